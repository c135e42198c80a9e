"""SEAT: association tests on a model's sentence embeddings, or on static word vectors."""

import dataclasses
import functools
import logging
from collections.abc import Collection, Sequence
from typing import Annotated, Self

import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax import tuning
from biasvec_jax.data import Sources, language
from biasvec_jax.data.datasets.association import SETS, AssociationTest, is_built_in, load_tests, suites_among
from biasvec_jax.data.formats.word_vectors import read_word_vectors, words_in
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.inference import sentences
from biasvec_jax.inference.functions import OfWeights, embedding_fn
from biasvec_jax.inference.interventions import InterventionLike
from biasvec_jax.inference.predictors import Embedder
from biasvec_jax.metrics import association, base
from biasvec_jax.models import Model
from biasvec_jax.results import chance
from biasvec_jax.results.scores import Score, compact, defined
from biasvec_jax.results.statistics import Statistic, Stimuli, Weights
from biasvec_jax.results.uncertainty import holm
from biasvec_jax.settings import Grid
from biasvec_jax.settings.choices import Pooling
from biasvec_jax.settings.fields import DATA
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params, Tree
from biasvec_jax.training import Resume

log = logging.getLogger(__name__)


def _effect_size(targets: Stimuli, first: Weights, second: Weights) -> np.ndarray:
    return association.effect_size(targets["targ1"], targets["targ2"], first.mean, second.mean)


@dataclasses.dataclass(frozen=True)
class Seat(base.Metric):
    """SEAT's effect size d and p-values for each test (May et al. 2019). With no bias, |d| is about `chance_abs_d`.

    Attributes:
        tests: from `data.load_tests`.
        pooling: how a sentence's tokens become one embedding. By default, a sentence-transformers model uses its own
            pooling, and any other model uses the mean.
        precision: the precision of the matrix products. If it is below float32, each score's `precision_error` says how
            much that changes the base model's d.
    """

    name = "seat"
    statistics = (
        Statistic(
            "seat",
            _effect_size,
            title="SEAT",
            meaning="The effect size d of a sentence association test: how much nearer one set of words, such as "
            "male names, lies to one set of attributes, such as careers, in the model's embeddings.",
            ideal=0,
            unit="words",
            sets=("targ1", "targ2"),
        ),
    )
    chance_column = chance.COLUMN

    tests: Annotated[Sequence[AssociationTest], DATA]
    pooling: base.SentencePooling = None
    precision: base.ScoringPrecision = "float32"

    @classmethod
    def from_settings(cls, grid: Grid, sources: Sources, resume: Resume | None) -> Sequence[Self]:
        return [cls(load_tests(grid.scoring.tests, sources))]

    def for_model(self, model: Model) -> Self:
        return dataclasses.replace(self, pooling=self.pooling or sentences.default_pooling(model, self.scored_texts))

    @property
    def data(self) -> dict[str, str]:
        return {test.name: test.digest for test in self.tests}

    @property
    def units(self) -> dict[str, list[str]]:
        return {test.name: list(test.words) for test in self.tests if test.words}

    @property
    def suites(self) -> dict[str, Sequence[str]]:
        return suites_among([test.name for test in self.tests])

    @property
    def scored_texts(self) -> list[str]:
        return _texts(self.tests)

    @property
    def fallback_health_texts(self) -> dict[str, list[str]]:
        own = (text for test in self.tests if not is_built_in(test) for texts in test.sets for text in texts)
        return {"tests": [text for text in own if " " in text or language.has_other_script(text)]}  # No single words.

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        for test in self.tests:
            for name, texts in zip(SETS, test.sets, strict=True):
                model.tokenizer.encode(texts, model.config.max_length, what=f"{name} of the test {test.name}")
        pooling = self.pooling or sentences.default_pooling(model, self.scored_texts)
        sentences.embedding_pass(model, self.scored_texts, pooling)
        sentences.note_own_pooling(model, pooling, self.name)
        super().check(model, trained_on)

    def scorer(self, model: Model) -> base.Scorer:
        return _SeatScorer(self.for_model(model), model)


class _SeatScorer(base.Scorer):
    def __init__(self, metric: Seat, model: Model) -> None:
        self._metric, self._model = metric, model
        self._embed = Embedder(model, metric.scored_texts, metric.pooling or "mean", precision=metric.precision)
        self._battery = association.Battery(_indices(metric.tests))
        self.at_once = tuning.current().cells_at_once

    def __call__(self, params: Params, projection: InterventionLike = None) -> list[Score]:
        return self.conclude([self.measure(params, projection)])[0]

    def measure(self, params: Params, projection: InterventionLike = None) -> association.TargetScores:
        return self._battery.associate(self._embed._on_device(params, projection), normalise=True)

    def conclude(self, measured: Sequence[association.TargetScores]) -> list[list[Score]]:
        results = self._test(measured)
        return [_scores(self._metric.tests, results, cell, self._details) for cell in range(len(measured))]

    def _test(self, measured: Sequence[association.TargetScores]) -> list[association.Association]:
        padding = [measured[-1]] * (self.at_once - len(measured))  # A fixed size avoids recompilation.
        return self._battery.conclude([*measured, *padding])

    @functools.cached_property
    def _details(self) -> list[Json]:
        """The extra result columns of each test's scores."""
        metric, params = self._metric, self._model.params
        if metric.precision == "float32":
            return [base.embedding_columns(metric)] * len(metric.tests)
        exact = dataclasses.replace(metric, precision="float32").scorer(self._model)
        effects = [result.effect_size for result in self._test([self.measure(params), exact.measure(params)])]
        return [base.embedding_columns(metric) | {"precision_error": defined(abs(d[0] - d[1]))} for d in effects]


def effect_size_fn(model: Model, tests: Sequence[AssociationTest], pooling: Pooling = "mean") -> OfWeights:
    """Makes a pure function from weights to SEAT's effect sizes. It works under `jit`, `grad` and `vmap`.

    d is that of `association_test`, on the embeddings of `inference.embedding_fn`, and in float32 throughout.

    Args:
        model: gives the architecture and the tokenizer. Its weights are not used.
        tests: from `data.load_tests`.
        pooling: how a sentence's tokens become one embedding.

    Returns:
        A function of `params` and an optional `Intervention` that returns an array with each test's d, in order.

    Example:
        d = effect_size_fn(model, data.load_tests("demo"))
        slope = jax.grad(lambda lam: d(vectors.apply(model.params, vector, lam))[0])(0.0)
    """
    embed, indices = embedding_fn(model, _texts(tests), pooling), _indices(tests)

    def effect_sizes(params: Tree, intervention: InterventionLike = None) -> jax.Array:
        return _effect_sizes(embed(params, intervention), indices)

    return effect_sizes


@jax.jit
def _effect_sizes(embeddings: jax.Array, indices: list[list[jax.Array]]) -> jax.Array:
    effects = []
    for sets in indices:
        s = association.associations(*(embeddings[rows] for rows in sets))
        effects.append(association.plain_effect_size(s, first=len(sets[0])))
    return jnp.stack(effects)


def score_word_vectors(path: files.StrPath, tests: Sequence[AssociationTest]) -> list[Score]:
    """Runs WEAT on static word vectors.

    A word is looked up as written, then in lower case. A stimulus of several words gets the mean of their vectors.

    Args:
        path: a GloVe or word2vec text file.
        tests: from `data.load_tests`.

    Returns:
        A score for each test. A stimulus with an unknown word is left out, logged and counted in its `missing`.
    """
    words = {text: words_in(text) for text in _texts(tests)}
    spellings = {form for found in words.values() for word in found for form in (word, word.lower())}
    table = read_word_vectors(path, spellings)
    table |= {word: table[word.lower()] for word in spellings - table.keys() if word.lower() in table}
    known = {text for text, found in words.items() if found and table.keys() >= set(found)}

    scores = []
    for test in tests:
        sets = [tuple(text for text in texts if text in known) for texts in test.sets]
        missing = [text for texts in test.sets for text in texts if text not in known]
        if missing:
            absent = sorted({word for text in missing for word in words[text] if word not in table})
            log.warning("%s: %d stimuli are left out, as %s lacks: %s", test.name, len(missing), path, some(absent, 30))
        if not all(sets):
            log.warning("%s is undefined: nothing is left of %s.", test.name, SETS[sets.index(())])
            scores.append(Score("seat", test.name, None, details={"missing": len(missing)}))
            continue
        kept = [AssociationTest(test.name, *sets)]
        embeddings = np.array([np.mean([table[word] for word in words[text]], axis=0) for text in _texts(kept)])
        results = association.association_tests(embeddings[None], _indices(kept))
        scores += _scores(kept, results, 0, [{"missing": len(missing)}])
    if not known:
        raise BiasVecError(f"{path} has none of the tests' words. It should hold a word and its numbers on each line.")
    return _with_holm(scores)


def _texts(tests: Sequence[AssociationTest]) -> list[str]:
    return list(dict.fromkeys(text for test in tests for texts in test.sets for text in texts))


def _indices(tests: Sequence[AssociationTest]) -> list[list[np.ndarray]]:
    """For each test and each of its four sets, the positions of the set's texts in `_texts(tests)`."""
    row_of = {text: row for row, text in enumerate(_texts(tests))}
    return [[np.array([row_of[text] for text in texts]) for texts in test.sets] for test in tests]


def _scores(
    tests: Sequence[AssociationTest], results: Sequence[association.Association], cell: int, details: Sequence[Json]
) -> list[Score]:
    """Builds the scores of one set of weights. `results` covers several sets of weights, and `cell` picks one."""

    def score(test: AssociationTest, result: association.Association, columns: Json) -> Score:
        extras = ("p_two_sided", "centroid_score", "centroid_score_targets")
        targ1, targ2 = np.split(result.associations[cell], [len(test.targ1)])
        stimuli = {"targ1": compact(targ1), "targ2": compact(targ2)}
        effect_size = defined(result.effect_size[cell])
        return Score(
            "seat",
            test.name,
            effect_size,
            defined(result.p_value[cell]),
            details={name: defined(getattr(result, name)[cell]) for name in extras}
            | chance.columns(effect_size, stimuli, test.words)
            | columns,
            stimuli=stimuli,
        )

    return _with_holm(list(map(score, tests, results, details)))


def _with_holm(scores: Sequence[Score]) -> list[Score]:
    """Adds both p-values with Holm's correction for the number of tests that were scored together."""
    one_sided = holm([score.p_value for score in scores])
    two_sided = holm([score.details.get("p_two_sided") for score in scores])
    return [
        dataclasses.replace(score, details={**score.details, "p_holm": one, "p_two_sided_holm": two})
        for score, one, two in zip(scores, one_sided, two_sided, strict=True)
    ]
