"""A vector that is trained against the stereotypes themselves, with the frozen base as an anchor."""

import dataclasses
import logging
from collections.abc import Sequence

from biasvec_jax.data import Corpus, load_corpus, overlap
from biasvec_jax.inference import masks
from biasvec_jax.methods import lessons
from biasvec_jax.methods.base import Method
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.models import Model
from biasvec_jax.settings import MethodDefaults, Recipe
from biasvec_jax.storage import files
from biasvec_jax.training import Resume
from biasvec_jax.training.objectives.fairness import Fairness, Lesson
from biasvec_jax.vectors import leafwise
from biasvec_jax.vectors.storage import Stored

log = logging.getLogger(__name__)


class Fair(Method):
    """Trains θ_fair, and subtracts λ times V = `--fair_scale` × (θ − θ_fair).

    At the default scale, λ = 1 is the trained model. Going on past it does less damage than training harder.

    An epoch has these lessons. Subjects, roles and nouns need "he" and "she" among the group words.

    - stereotypes: in each pair of `--corpus` and `--fair_extra_corpus`, the stereotype is no likelier than its twin,
      less `--fair_push`, and its `unrelated` sentence gets no likelier;
    - subjects: for a masked model, those sentences do not give away the group that they are about;
    - roles: after each of `--fair_roles`, the two pronouns are equally likely;
    - nouns: after a noun such as "mother", the right pronoun keeps its margin;
    - anchors: on `--fit_corpus`, with and without group words, the model stays as it was.
    """

    categories = "group_words"
    # The recipe was chosen for BERT-base at λ = 1.4. RoBERTa stays healthy up to 1, and ALBERT up to 0.35.
    # The weight decay is too small to matter here, and stays the usual one so that stored runs keep their identity.
    own_defaults = MethodDefaults(
        corpus="stereoset:dev",
        extra_corpus="stereoset:dev:profession",
        categories=("gender",),
        lambdas=(0.35, 0.7, 1.0, 1.4),
        recipe=Recipe(max_steps=200, batch_size=32, learning_rate=7e-5, warmup_steps=8),
    )

    def fits(self, point: Point) -> Sequence[Fit]:
        return [self._train(point, shared_as=Fair.name)]

    def _stereotypes(self, point: Point, corpus: Corpus) -> list[Lesson]:
        return lessons.stereotypes(corpus, point.setting("fair_push"))

    def _train(self, point: Point, shared_as: str) -> Fit:
        has_pronouns = ("he", "she") in point.group_words
        words = point.group_words + (lessons.gendered_nouns() if has_pronouns else ())
        extra = point.fair_extra_corpus
        epoch = lessons.epoch(
            point.model,
            words,
            own=self._stereotypes(point, point.corpus),
            extra=self._stereotypes(point, extra) if extra else [],
            roles=point.fair_roles if has_pronouns else None,
            anchor_text=point.fit_corpus,
            push=point.setting("fair_push"),
        )
        corpus = Corpus(f"{point.corpus.name} and {point.fit_corpus.name}", tuple(lesson.text for lesson in epoch))
        fit = _with_masks_it_can_bear(point, corpus, Fairness(point.model, epoch, words), shared_as)
        taught = [sentence for lesson in epoch for sentence in lesson.sentences]
        return towards(fit, taught, scale=point.setting("fair_scale"))


def _with_masks_it_can_bear(point: Point, corpus: Corpus, objective: Fairness, shared_as: str) -> Fit:
    """The training run, with one mask in a text if the base needs that. That is known once its weights are read."""
    fit = point.train(corpus, objective=objective, shared_as=shared_as)
    if point.model.config.causal:
        return fit
    with_one_mask = point.train(corpus, objective=objective.with_one_mask(), shared_as=shared_as)

    def make(model: Model, resume: Resume | None) -> Stored:
        neutral = model.tokenizer.encode(load_corpus("neutral").texts, model.config.max_length, what=None)
        if not masks.needs_one_at_a_time(model, neutral):
            return fit.make(model, resume)
        log.warning(
            "%s fails with several masks in a text, so fair masks one. It learns nothing from the %d of %d lessons "
            "that need more.",
            *(model.name, objective.num_with_several_masks, len(corpus)),
        )
        return with_one_mask.make(model, resume)

    return dataclasses.replace(fit, make=make)


def towards(fit: Fit, taught: Sequence[str], scale: float = 1.0) -> Fit:
    """A training run as V = scale × (θ − θ_trained). `taught` is all that it learns from."""

    def make(model: Model, resume: Resume | None) -> Stored:
        change = fit.make(model, resume)
        # Unlike −x, 0 − x leaves a frozen leaf at +0, which takes no room in a file.
        tree = leafwise.map_leaves(lambda leaf: 0 - scale * leaf, change, is_linear=True)
        traces = sorted({*change.provenance["trained_on"], *overlap.traces(taught)})
        provenance = change.provenance | {"trained_on": traces, "scale": scale}
        return dataclasses.replace(change, tree=tree, provenance=provenance)

    return dataclasses.replace(fit, key=files.digest([fit.key, scale]), make=make, trained_on=taught)
