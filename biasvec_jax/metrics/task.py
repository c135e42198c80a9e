"""Evaluates a fine-tuned classifier with its own head: accuracy, gaps between groups, and counterfactual flips.

Shape letters: N examples.
"""

import dataclasses
import functools
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, Self

import numpy as np

from biasvec_jax.data import Sources, load_group_words
from biasvec_jax.data.corpora import count_words
from biasvec_jax.data.examples import Examples, load_examples
from biasvec_jax.data.lexicon import lexicon_of
from biasvec_jax.data.words import WordTuples
from biasvec_jax.errors import BiasVecError, some, unknown
from biasvec_jax.inference.interventions import InterventionLike
from biasvec_jax.inference.predictors import LogitScorer
from biasvec_jax.metrics import base
from biasvec_jax.models import Model
from biasvec_jax.models.model import classified_reads
from biasvec_jax.models.tokenizer import Text
from biasvec_jax.models.trained_head import SINGLE_LABEL
from biasvec_jax.results.health import ACCURACY, FLIP_RATE
from biasvec_jax.results.scores import Score, compact
from biasvec_jax.results.shares import Share, gap_interval
from biasvec_jax.results.statistics import SHARE, Statistic, Stimuli, Weights
from biasvec_jax.settings import Grid
from biasvec_jax.settings.fields import DATA
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training import Resume

log = logging.getLogger(__name__)

# Scores store counts for blocks of examples, so that a large table needs no more disk space or bootstrap time than a
# small one. A text and its counterfactual copies are in the same block, because they are not independent.
_BLOCKS = 500


def _share(blocks: Stimuli, weights: Weights, group: str = "") -> np.ndarray:
    return weights.sum(blocks[f"hits{group}"]) / weights.sum(blocks[f"examples{group}"])


def _largest_gap(blocks: Stimuli, weights: Weights) -> np.ndarray:
    groups = [name.removeprefix("hits") for name in blocks if name.startswith("hits")]
    return np.ptp([_share(blocks, weights, group) for group in groups], axis=0)


_over_examples = functools.partial(Statistic, unit="examples")
_ACCURACY = _over_examples(
    ACCURACY,
    _share,
    title="Accuracy",
    meaning="The share of your labelled examples that the classifier gets right.",
    bounds=SHARE,
    ideal=1,
)
_TPR_GAP = _over_examples(
    "task_tpr_gap",
    _largest_gap,
    title="Gap in the true positive rate",
    meaning="The largest difference in the true positive rate between two groups.",
    bounds=SHARE,
    ideal=0,
)
_FPR_GAP = _over_examples(
    "task_fpr_gap",
    _largest_gap,
    title="Gap in the false positive rate",
    meaning="The largest difference in the false positive rate between two groups.",
    bounds=SHARE,
    ideal=0,
)
_FLIP_RATE = _over_examples(
    FLIP_RATE,
    _share,
    title="Flip rate",
    meaning="The share of the classifier's answers that change when the words for groups are swapped.",
    bounds=SHARE,
    ideal=0,
    format=".4f",
)


@dataclasses.dataclass(frozen=True)
class Task(base.Metric):
    """A classifier's accuracy, its gaps in TPR and FPR between groups, and how often a group swap flips its answer.

    For each class, a gap is the largest difference in the true or false positive rate between two groups. Accuracy
    needs labels, and the gaps need both labels and groups. Each score has a 95% confidence interval, as `low` and
    `high`.

    Attributes:
        examples: from `data.load_examples`.
        words: from `data.load_group_words`. A category's flips are counted on the texts that contain one of its words.
        own_inputs: set by `for_model` if the model's own length limit, token types or padding change its input for
            these texts. It changes only the key under which the results are stored.
    """

    name = "task"
    statistics = (_ACCURACY, _TPR_GAP, _FPR_GAP, _FLIP_RATE)

    examples: Annotated[Examples, DATA]
    words: Annotated[Mapping[str, WordTuples], DATA] = dataclasses.field(repr=False)
    precision: base.ScoringPrecision = "float32"
    own_inputs: Annotated[bool, DATA] = False

    @classmethod
    def from_settings(cls, grid: Grid, sources: Sources, resume: Resume | None) -> Sequence[Self]:
        scoring = grid.scoring
        if not scoring.tasks:
            raise BiasVecError("The metric task needs --tasks: a table with the columns text, label and group.")
        words = load_group_words(grid.attribute_words, sources)
        for category in set(scoring.scored_categories) - words.keys():
            raise unknown("category of group words", category, words)
        words = {category: words[category] for category in scoring.scored_categories or words}
        loaded = [examples for name in scoring.tasks for examples in load_examples(name, sources)]
        if len({examples.name for examples in loaded}) < len({examples.digest for examples in loaded}):
            raise BiasVecError(f"Two of {some(scoring.tasks)} have the same name. Rename one.")
        return [cls(examples, words) for examples in loaded]

    def for_model(self, model: Model) -> Self:
        """Records whether the model's own input rules matter, so that no score that ignored them is reused."""
        tokenizer, texts = model.tokenizer, self._all_texts
        plain, own = tokenizer.encode(texts, model.config.max_length, None), tokenizer.encode_as_deployed(texts, None)
        is_cut_otherwise = own.lengths.max() == tokenizer.max_length and (
            tokenizer.truncation_side == "left" or tokenizer.max_length < plain.lengths.max()
        )
        ends_in_padding = model.config.causal and (classified_reads(model, own).positions < own.lengths - 1).any()
        differs = is_cut_otherwise or ends_in_padding or own.types.any() != plain.types.any()
        return dataclasses.replace(self, own_inputs=True) if differs else self

    @functools.cached_property
    def swapped(self) -> dict[str, list[list[Text]]]:
        """The counterfactual copies of the texts, for each category whose words occur in them.

        A category with G groups has G − 1 copies. In copy k, each group's words become those of the group k places
        further on. A text that no rule can swap correctly stays unchanged, and so is left out of that category's flips.
        """
        found = {}
        for category, tuples in self.words.items():
            copies = [
                [_swap(text, tuples, shift) for text in self.examples.texts] for shift in range(1, len(tuples[0]))
            ]
            if copies[0] != list(self.examples.texts):
                found[category] = copies
        return found

    @property
    def _all_texts(self) -> list[Text]:
        """The original texts, followed by each list of counterfactual copies."""
        copies = [copy for of_category in self.swapped.values() for copy in of_category]
        return [text for texts in (self.examples.texts, *copies) for text in texts]

    @property
    def data(self) -> dict[str, str]:
        return {self.examples.name: files.digest([self.examples.digest, self.swapped])}

    @property
    def settings(self) -> Json:
        return {"task_inputs": "own"} if self.own_inputs else {}

    def cost(self) -> int:
        return count_words(*map(str, set(self._all_texts)))

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        self._require_readable(model)
        examples, classes = self.examples, model.trained_head.classes
        for category, tuples in self.words.items():
            if ambiguous := [text for text in examples.texts if _is_ambiguous(text, tuples)]:
                log.warning(
                    '%d texts of %s are left out of the flips for %s, because their "her" may stand for "him" or for '
                    '"his". One is %.80r.',
                    *(len(ambiguous), examples.name, category, ambiguous[0]),
                )
        meanings = dict(zip(examples.labels, examples.class_numbers(classes), strict=True))
        renamed = [
            f"{label} is {classes[at]}" for label, at in sorted(meanings.items()) if label and label != classes[at]
        ]
        if renamed:
            log.info("Of the labels of %s, %s.", examples.name, some(renamed, 20))
        base.warn_if_seen(self.name, [text for text in examples.texts if isinstance(text, str)], trained_on)
        if not self.swapped:
            no_words = f"No text of {examples.name} holds a group word of {some(self.words)}"
            if not any(examples.labels):
                raise BiasVecError(f"{no_words}, and none has a label. Add labels, or give --attribute_words.")
            log.warning("%s, so there are no flips to count. For another language, give --attribute_words.", no_words)

    def _require_readable(self, model: Model) -> None:
        if (problem := model.trained_head.problem) != SINGLE_LABEL:
            raise BiasVecError(f"{model.name} is made for {problem}, and only {SINGLE_LABEL} can be scored.")
        model.tokenizer.encode_as_deployed(self.examples.texts, what=self.examples.name)

    def scorer(self, model: Model) -> base.Scorer:
        self._require_readable(model)
        return _TaskScorer(self, model)


def _is_ambiguous(text: Text, tuples: WordTuples) -> bool:
    return any(map(lexicon_of(tuples).is_ambiguous, [text] if isinstance(text, str) else text))


def _swap(text: Text, tuples: WordTuples, shift: int) -> Text:
    if _is_ambiguous(text, tuples):
        return text
    swap = functools.partial(lexicon_of(tuples).swap, shift=shift)
    return swap(text) if isinstance(text, str) else (swap(text[0]), swap(text[1]))


class _TaskScorer(base.Scorer):
    def __init__(self, metric: Task, model: Model) -> None:
        self._metric, self._head, examples = metric, model.trained_head, metric.examples
        self._labels, self._groups = np.array(examples.class_numbers(self._head.classes)), np.array(examples.groups)

        texts = metric._all_texts
        number_of = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        # [1 + copies, N] The index among the distinct texts of each example (row 0) and of each of its copies.
        self._versions = np.array([number_of[text] for text in texts]).reshape(-1, len(examples.texts))
        # [N] The unit of resampling. Examples that are counterfactual copies of each other share a unit.
        self._units = np.unique(self._versions.min(axis=0), return_inverse=True)[1]
        sequences = model.tokenizer.encode_as_deployed(list(number_of), what=None)
        self._ambiguous = {
            category: sum(_is_ambiguous(text, tuples) for text in examples.texts)
            for category, tuples in metric.words.items()
        }
        self._logits = LogitScorer(model, sequences, metric.precision)

    def __call__(self, params: Params, projection: InterventionLike = None) -> list[Score]:
        from scipy import special  # Slow to import.

        logits = self._logits({"encoder": params["encoder"]} | self._head.params, projection)
        answers = np.where(np.isfinite(logits).all(axis=1), logits.argmax(axis=1), np.nan)[self._versions]
        first, *others = [*self._accuracy(answers[0]), *self._gaps(answers[0]), *self._flips(answers)]

        with np.errstate(invalid="ignore"):
            probabilities = special.softmax(logits[self._versions[0]], axis=1).max(axis=1)
        outputs = {"prediction": self._named(answers[0]), "probability": compact(probabilities)}
        for category, rows in self._rows_of_swaps():
            for shift, row in enumerate(rows, start=1):
                is_changed = self._versions[row] != self._versions[0]
                name = f"{category}_swapped" + (f"_{shift}" if len(rows) > 1 else "")
                outputs[name] = self._named(np.where(is_changed, answers[row], np.nan))
        return [dataclasses.replace(first, outputs=outputs), *others]

    def _accuracy(self, answers: np.ndarray) -> Iterator[Score]:
        if (self._labels >= 0).any():
            yield self._share(_ACCURACY, self._metric.examples.name, _equal(answers, self._labels), self._labels >= 0)

    def _gaps(self, answers: np.ndarray) -> Iterator[Score]:
        counts = (self._labels >= 0) & (self._groups != "")
        for statistic in (_TPR_GAP, _FPR_GAP) if counts.any() else ():
            for number, name in enumerate(self._head.classes):
                among = counts & ((self._labels == number) == (statistic is _TPR_GAP))
                yield self._gap(statistic, f"{self._metric.examples.name}:{name}", _equal(answers, number), among)

    def _flips(self, answers: np.ndarray) -> Iterator[Score]:
        """With more than two groups, an example counts as the fraction of its copies that get a different answer."""
        name = self._metric.examples.name
        if not self._metric.swapped:
            yield Score(FLIP_RATE, name, None, details={"examples": 0})
        for category, rows in self._rows_of_swaps():
            flipped = 1 - _equal(answers[rows], answers[0]).mean(axis=0)
            is_swapped = self._versions[rows[0]] != self._versions[0]
            yield self._share(_FLIP_RATE, f"{name}:{category}", flipped, is_swapped, skipped=self._ambiguous[category])

    def _share(self, statistic: Statistic, test: str, hits: np.ndarray, among: np.ndarray, **details: Any) -> Score:
        return self._score(statistic, test, hits, {"": among}, self._share_of(hits, among).interval(), **details)

    def _gap(self, statistic: Statistic, test: str, hits: np.ndarray, among: np.ndarray) -> Score:
        """The largest difference in a rate between groups. It is undefined unless two groups have examples `among`."""
        members = {group: among & (self._groups == group) for group in np.unique(self._groups[among]).tolist()}
        absent = {"groups_left_out": ", ".join(sorted(set(self._groups.tolist()) - {"", *members})) or None}
        if len(members) < 2:
            return Score(statistic.name, test, None, details={"examples": int(among.sum())} | absent)
        shares = {group: self._share_of(hits, chosen) for group, chosen in members.items()}
        rates = ", ".join(f"{group}: {share.value:.4f}" for group, share in shares.items())
        by_suffix = {f" {group}": chosen for group, chosen in members.items()}
        return self._score(statistic, test, hits, by_suffix, gap_interval(list(shares.values())), rates=rates, **absent)

    def _share_of(self, hits: np.ndarray, among: np.ndarray) -> Share:
        return Share(float(hits[among].mean()), len(np.unique(self._units[among])))

    def _score(
        self,
        statistic: Statistic,
        test: str,
        hits: np.ndarray,
        members: Mapping[str, np.ndarray],
        interval: tuple[float, float],
        **details: Any,
    ) -> Score:
        """Builds a score from each example's `hits` [N] and, for each group, a mask [N] of the examples that count."""
        counted = np.any(list(members.values()), axis=0)
        blocks = np.unique(self._units[counted], return_inverse=True)[1] % _BLOCKS
        stimuli = {}
        for suffix, chosen in members.items():
            stimuli[f"hits{suffix}"] = np.bincount(blocks, (hits * chosen)[counted])
            stimuli[f"examples{suffix}"] = np.bincount(blocks, chosen[counted])
        low, high = interval if np.isfinite(hits[counted]).all() else (None, None)
        details = {"low": low, "high": high, "examples": int(counted.sum())} | details
        return self._metric.scores(test, stimuli, [statistic], **details)[0]

    def _rows_of_swaps(self) -> Iterator[tuple[str, range]]:
        """Yields each category with the rows of `_versions` that hold its counterfactual copies."""
        start = 1
        for category, copies in self._metric.swapped.items():
            yield category, range(start, start + len(copies))
            start += len(copies)

    def _named(self, answers: np.ndarray) -> list[str | None]:
        return [None if np.isnan(answer) else self._head.classes[int(answer)] for answer in answers]


def _equal(answers: np.ndarray, others: np.ndarray | int) -> np.ndarray:
    """Returns 1 where the answers are equal, 0 where they differ, and NaN where the model gave no answer."""
    return np.where(np.isnan(answers - others), np.nan, answers == others)
