"""The group direction, removed only from the embeddings of words that should be neutral."""

from collections.abc import Sequence

from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.methods.project_all import ProjectAll, fit_projected_embeddings


class ProjectWords(ProjectAll):
    """As `project_all`, but for `--neutral_words` alone."""

    def fits(self, point: Point) -> Sequence[Fit]:
        return [fit_projected_embeddings(point, point.group_words, point.neutral_words)]
