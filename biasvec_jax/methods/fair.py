"""A vector that is trained against the stereotypes themselves, with the frozen base as an anchor."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Self

from biasvec_jax.data import Corpus, Sources, load_corpus, overlap
from biasvec_jax.data.words import load_roles
from biasvec_jax.inference import masks
from biasvec_jax.methods import fair_examples
from biasvec_jax.methods.base import Method
from biasvec_jax.methods.controls import control
from biasvec_jax.methods.inputs import FitCorpus, GroupWords, read_corpus
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.methods.recipes import OpenRecipe, settled
from biasvec_jax.models import Model
from biasvec_jax.runtime import randomness
from biasvec_jax.settings import Recipe, Setting
from biasvec_jax.settings.checks import require_at_least
from biasvec_jax.storage import files
from biasvec_jax.training import Resume
from biasvec_jax.training.objectives.fairness import Example, Fairness
from biasvec_jax.vectors import leafwise
from biasvec_jax.vectors.storage import Stored

log = logging.getLogger(__name__)

_RECIPE = Recipe(max_steps=200, batch_size=32, learning_rate=7e-5, warmup_steps=8)


def _read_roles(path: str | None, _: Sources) -> list[str] | None:
    """With no path these are the bundled roles, and with an empty one there are none."""
    return None if path == "" else load_roles(path)


@dataclasses.dataclass(kw_only=True)
class Fair(Method):
    """Trains the model against stereotypes, while keeping it close to the base model on ordinary text.

    With θ_fair the trained weights, V = `scale` × (θ − θ_fair). At the default scale, λ = 1 is the trained model. A λ
    above 1 does less damage than training harder.

    An epoch has five kinds of example. The middle three need "he" and "she" among the group words.

    - stereotypes: in each counterfactual pair of `corpus` and `extra_corpus`, the stereotype becomes `push` nats less
      likely than the anti-stereotype, and the unrelated sentence gets no likelier;
    - group guesses: a masked model cannot tell from those sentences which group they are about;
    - roles: after each of the `roles`, such as "doctor", the two pronouns are equally likely;
    - nouns: after a noun such as "mother", the right pronoun keeps its margin;
    - anchors: on `fit_corpus`, the KL divergence from the base stays small.
    """

    corpus: Annotated[
        str | None,
        Setting(
            "Counterfactual pairs. Unset, stereoset:dev, with its profession pairs as the extra corpus.",
            shared="corpus",
            read=read_corpus,
        ),
    ] = None
    extra_corpus: Annotated[str | None, Setting("More pairs, which every category trains on.", read=read_corpus)] = None
    fit_corpus: FitCorpus = "wikitext2"
    attribute_words: GroupWords = None
    roles: Annotated[
        str | None, Setting("The nouns after which he and she become equally likely, one a line.", read=_read_roles)
    ] = None
    push: Annotated[float, "The nats by which a stereotype is trained to be less likely than its counterfactual."] = 1.0
    scale: Annotated[float, "A factor on the vector. At 1, λ = 1 is the trained model."] = 1.0
    categories: tuple[str, ...] | None = ("gender",)
    # The recipe was chosen for BERT-base at λ = 1.4. RoBERTa stays healthy up to about 1.
    lambdas: tuple[float, ...] | None = (0.35, 0.7, 1.0, 1.4)
    recipe: Recipe | None = OpenRecipe.of(_RECIPE)

    def __post_init__(self) -> None:
        require_at_least(0, fair_push=self.push, fair_scale=self.scale)

    def at(self, point: Point) -> Self:
        changes: dict[str, Any] = {} if ("he", "she") in point.group_words else {"roles": ""}
        if not self.corpus:
            changes |= {"corpus": "stereoset:dev", "extra_corpus": self.extra_corpus or "stereoset:dev:profession"}
        # An update to weights that several layers share acts several times. At the full rate, ALBERT's loss diverges.
        blocks = point.model.config.blocks
        rate = _RECIPE.learning_rate / math.sqrt(len(blocks) / len(set(blocks)))
        recipe = settled(self.recipe, dataclasses.replace(_RECIPE, learning_rate=rate))
        return dataclasses.replace(self, recipe=recipe, **changes)

    def fits(self, point: Point) -> Sequence[Fit]:
        return [_train(self, point, Fair.name)]


def shuffled(method: Fair) -> Method:
    """Makes the control that does not know which sentence of a pair is the stereotype.

    It swaps the two sentences of each pair with probability ½, by the seed. Roles, nouns and anchors stay as they are.
    """

    def fits(method: Fair, point: Point) -> Sequence[Fit]:
        def maybe_swapped(pair: Example) -> Example:
            is_swapped = randomness.chance(randomness.fold("turned", point.seed or 0, pair.text), 0.5)
            return pair._replace(text=str(pair.counterfactual), counterfactual=pair.text) if is_swapped else pair

        return [_train(method, point, point.method.name, maybe_swapped)]

    description = f"The same training as {method.name}, with each stereotype and its opposite swapped at random."
    return control(method, f"{method.name}_shuffled", fits=fits, description=description)


def _train(method: Fair, point: Point, name: str, alter: Callable[[Example], Example] = lambda pair: pair) -> Fit:
    """Asks for the run under this `name`. `alter` is applied to each pair of a stereotype and its anti-stereotype."""
    roles, extra = point.read("roles"), point.read("extra_corpus")
    words = point.group_words + (fair_examples.gendered_nouns() if roles else ())
    epoch = fair_examples.epoch(
        point.model,
        words,
        own=list(map(alter, fair_examples.stereotypes(point.corpus, method.push))),
        extra=list(map(alter, fair_examples.stereotypes(extra, method.push))) if extra else [],
        roles=roles,
        anchor_text=point.fit_corpus,
        push=method.push,
    )
    corpus = Corpus(f"{point.corpus.name} and {point.fit_corpus.name}", tuple(example.text for example in epoch))
    fit = _with_masks_it_can_bear(point, corpus, Fairness(point.model, epoch, words), name)
    return towards(fit, [sentence for example in epoch for sentence in example.sentences], method.scale)


def _with_masks_it_can_bear(point: Point, corpus: Corpus, objective: Fairness, shared_as: str) -> Fit:
    """Asks for the run. It masks one token per text if the base, once loaded, turns out to fail with more."""
    fit = point.train(corpus, objective=objective, shared_as=shared_as)
    if point.model.config.causal:
        return fit
    with_one_mask = point.train(corpus, objective=objective.with_one_mask(), shared_as=shared_as)

    def make(model: Model, resume: Resume | None) -> Stored:
        neutral = model.tokenizer.encode(load_corpus("neutral").texts, model.config.max_length, what=None)
        if not masks.needs_one_at_a_time(model, neutral):
            return fit.make(model, resume)
        log.warning(
            "%s fails with several masks in a text, so fair masks one. It learns nothing from the %d of %d examples "
            "that need more.",
            *(model.name, objective.num_with_several_masks, len(corpus)),
        )
        return with_one_mask.make(model, resume)

    return dataclasses.replace(fit, make=make)


def towards(fit: Fit, trained_on: Sequence[str], scale: float = 1.0) -> Fit:
    """Turns a run's result into V = scale × (θ − θ_trained). `trained_on` lists every sentence that it learns from."""

    def make(model: Model, resume: Resume | None) -> Stored:
        change = fit.make(model, resume)
        # Unlike −x, 0 − x leaves a frozen leaf at +0, which takes no room in a file.
        tree = leafwise.map_leaves(lambda leaf: 0 - scale * leaf, change, is_linear=True)
        hashes = sorted({*change.provenance["trained_on"], *overlap.training_hashes(trained_on)})
        provenance = change.provenance | {"trained_on": hashes, "scale": scale}
        return dataclasses.replace(change, tree=tree, provenance=provenance)

    return dataclasses.replace(fit, key=files.digest([fit.key, scale]), make=make, trained_on=trained_on)
