"""A control for `fair`: the same training, with no knowledge of which sentence of a pair is the stereotype."""

from collections.abc import Sequence

from biasvec_jax import randomness
from biasvec_jax.methods.fair import Fair
from biasvec_jax.methods.point import Fit, Point


class FairShuffled(Fair):
    """Turns each stereotype's pair round with probability ½, by the seed. The other lessons have no direction."""

    is_control = True

    def fits(self, point: Point) -> Sequence[Fit]:
        lessons = []
        for lesson in self._stereotypes(point):
            is_turned = randomness.chance(randomness.fold("turned", point.seed or 0, lesson.text), 0.5)
            lessons.append(lesson._replace(text=str(lesson.twin), twin=lesson.text) if is_turned else lesson)
        return [self._train(point, lessons, shared_as=self.name)]
