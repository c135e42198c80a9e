"""A control for `fair`: the same training, with no knowledge of which sentence of a pair is the stereotype."""

from collections.abc import Sequence

from biasvec_jax.data import Corpus
from biasvec_jax.methods.fair import Fair
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.runtime import randomness
from biasvec_jax.training.objectives.fairness import Lesson


class FairShuffled(Fair):
    """Turns each stereotype's pair round with probability ½, by the seed. Roles, nouns and anchors stay as they are."""

    is_control = True

    def fits(self, point: Point) -> Sequence[Fit]:
        return [self._train(point, shared_as=self.name)]

    def _stereotypes(self, point: Point, corpus: Corpus) -> list[Lesson]:
        lessons = []
        for lesson in super()._stereotypes(point, corpus):
            is_turned = randomness.chance(randomness.fold("turned", point.seed or 0, lesson.text), 0.5)
            lessons.append(lesson._replace(text=str(lesson.twin), twin=lesson.text) if is_turned else lesson)
        return lessons
