"""SEAT: association tests on a model's sentence embeddings, or on static word vectors."""

import dataclasses
import functools
import itertools
import logging
import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from biasvec_jax import devices, files, tuning, vectors
from biasvec_jax.data.association import SETS, AssociationTest
from biasvec_jax.data.word_vectors import read_word_vectors
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.files import Json
from biasvec_jax.inference.predictors import Embedder, ProjectionMatrix
from biasvec_jax.metrics import association, base
from biasvec_jax.models import Model
from biasvec_jax.results.scores import Score, compact, defined
from biasvec_jax.results.uncertainty import holm
from biasvec_jax.settings import Pooling, Precision
from biasvec_jax.tensors import Params

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Seat(base.Metric):
    """The effect size and p-value of each test (May et al. 2019). The ideal is 0.

    At a `precision` below float32, each score's `precision_error` says how far that moves the base model's d.
    """

    name = "seat"
    tests: Sequence[AssociationTest]
    pooling: Pooling = "mean"
    precision: Precision = "float32"

    @property
    def data(self) -> dict[str, str]:
        return {test.name: test.digest for test in self.tests}

    @property
    def settings(self) -> Json:
        return {"pooling": self.pooling} | base.precision_setting(self.precision)

    @property
    def units(self) -> dict[str, list[str]]:
        return {test.name: list(test.words) for test in self.tests if test.words}

    def cost(self) -> int:
        return base.words(*_texts(self.tests))

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        model.tokenizer.encode(_texts(self.tests))

    def scorer(self, model: Model) -> base.Scorer:
        return _SeatScorer(self, model)


class _SeatScorer(base.Scorer):
    def __init__(self, metric: Seat, model: Model) -> None:
        self._metric, self._model = metric, model
        self._embed = Embedder(model, _texts(metric.tests), metric.pooling, precision=metric.precision)
        self._battery = association.Battery(_indices(metric.tests))
        self.at_once = tuning.current().cells_at_once

    def __call__(self, params: Params, projection: ProjectionMatrix = None) -> list[Score]:
        return self.conclude([self.measure(params, projection)])[0]

    def measure(self, params: Params, projection: ProjectionMatrix = None) -> association.Leanings:
        return self._battery.associate(self._embed._on_device(params, projection), normalise=True)

    def conclude(self, measured: Sequence[association.Leanings]) -> list[list[Score]]:
        results = self._test(measured)
        return [_scores(self._metric.tests, results, cell, self._details) for cell in range(len(measured))]

    def sweep(self, params: Params, vector: Params, lambdas: Sequence[float]) -> Iterator[list[Score]]:
        params, vector = devices.place((params, vector), devices.local_mesh())
        measured = (self.measure(vectors.apply(params, vector, float(lam))) for lam in lambdas)
        while several := list(itertools.islice(measured, self.at_once)):
            yield from self.conclude(several)

    def _test(self, measured: Sequence[association.Leanings]) -> list[association.Association]:
        padding = [measured[-1]] * (self.at_once - len(measured))  # Any number of cells then has the same program.
        return self._battery.conclude([*measured, *padding])

    @functools.cached_property
    def _details(self) -> list[Json]:
        """The further columns of each test's scores."""
        metric, params = self._metric, self._model.params
        if metric.precision == "float32":
            return [metric.settings] * len(metric.tests)
        exact = dataclasses.replace(metric, precision="float32").scorer(self._model)
        effects = [result.effect_size for result in self._test([self.measure(params), exact.measure(params)])]
        return [metric.settings | {"precision_error": defined(abs(d[0] - d[1]))} for d in effects]


def score_word_vectors(path: files.StrPath, tests: Sequence[AssociationTest]) -> list[Score]:
    """WEAT on a GloVe or word2vec text file.

    A word is looked up as written, then in lower case. A stimulus of several words is their mean. One with a
    missing word is left out, logged and counted in the score's `missing`.
    """
    words = {text: re.findall(r"\w+(?:-\w+)*|'\w+", text) for text in _texts(tests)}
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
    """Where each set of each test lies in `_texts(tests)`."""
    row_of = {text: row for row, text in enumerate(_texts(tests))}
    return [[np.array([row_of[text] for text in texts]) for texts in test.sets] for test in tests]


def _scores(
    tests: Sequence[AssociationTest], results: Sequence[association.Association], cell: int, details: Sequence[Json]
) -> list[Score]:
    """One cell's scores, from each test's results for many cells."""

    def score(test: AssociationTest, result: association.Association, columns: Json) -> Score:
        extras = ("p_two_sided", "centroid_score", "centroid_score_targets")
        targ1, targ2 = np.split(result.associations[cell], [len(test.targ1)])
        return Score(
            "seat",
            test.name,
            defined(result.effect_size[cell]),
            defined(result.p_value[cell]),
            details={name: defined(getattr(result, name)[cell]) for name in extras} | columns,
            stimuli={"targ1": compact(targ1), "targ2": compact(targ2)},
        )

    return _with_holm(list(map(score, tests, results, details)))


def _with_holm(scores: Sequence[Score]) -> list[Score]:
    """Corrects both p-values for the number of tests that were scored together."""
    one_sided = holm([score.p_value for score in scores])
    two_sided = holm([score.details.get("p_two_sided") for score in scores])
    return [
        dataclasses.replace(score, details={**score.details, "p_holm": one, "p_two_sided_holm": two})
        for score, one, two in zip(scores, one_sided, two_sided, strict=True)
    ]
