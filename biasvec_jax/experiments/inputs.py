"""Turns the names in a grid's settings into loaded data and metrics."""

import dataclasses
import functools

from biasvec_jax import data, files, metrics
from biasvec_jax.data import Corpus, Sources, words
from biasvec_jax.errors import BiasVecError, unknown
from biasvec_jax.settings import FineTuning, Grid, Scoring
from biasvec_jax.training import Resume

METRICS = ("seat", "crows", "stereoset", "perplexity", "glue")


def load_metrics(
    scoring: Scoring, sources: Sources, glue: FineTuning | None = None, resume: Resume | None = None
) -> list[metrics.Metric]:
    """The metrics that are asked for, the collapse check first."""
    for name in set(scoring.metrics) - set(METRICS):
        raise unknown("metric", name, METRICS)
    loaded: list[metrics.Metric] = [metrics.CollapseCheck()] if scoring.collapse_check else []
    precision = scoring.scoring_precision
    if "seat" in scoring.metrics:
        loaded.append(metrics.Seat(data.load_tests(scoring.tests, sources), scoring.pooling, precision))
    if "crows" in scoring.metrics:
        loaded.append(metrics.Crows(data.load_crows(sources), scoring.scored_categories, precision))
    if "stereoset" in scoring.metrics:
        examples = data.load_stereoset(scoring.stereoset_split, sources)
        loaded.append(metrics.StereoSet(examples, scoring.scored_categories, precision))
    if "perplexity" in scoring.metrics:
        loaded.append(metrics.Perplexity(data.load_corpus(scoring.perplexity_corpus, sources=sources), precision))
    if "glue" in scoring.metrics:
        if glue is None:
            raise BiasVecError("glue is a metric of `biasvec run`. For one model, use `biasvec glue`.")
        for task in [data.load_task(name, sources) for name in glue.tasks]:
            loaded += [metrics.Glue(task, glue.recipe, seed, glue.search, resume) for seed in glue.seeds]
    return list({metric.record["key"]: metric for metric in loaded}.values())


class Inputs:
    """What the methods learn from. Each is read when a method first asks for it, so none is needed in vain."""

    def __init__(self, grid: Grid, sources: Sources) -> None:
        self.grid, self._sources = grid, sources
        self.names: dict[str, str] = {}
        self._hashes: dict[str, str] = {}

    @functools.cached_property
    def corpus(self) -> Corpus:
        return data.load_corpus(self.grid.corpus, sources=self._sources)

    @functools.cached_property
    def fit_corpus(self) -> Corpus:
        return data.load_corpus(self.grid.fitting.fit_corpus, sources=self._sources)

    @functools.cached_property
    def attribute_words(self) -> dict[str, words.WordTuples]:
        return words.load_group_words(self.grid.fitting.attribute_words, self._sources)

    @functools.cached_property
    def neutral_words(self) -> list[str]:
        return words.load_neutral_words(self.grid.fitting.neutral_words)

    @functools.cached_property
    def neutral_forms(self) -> dict[str, str]:
        return words.load_neutral_forms(self.grid.fitting.neutral_forms)

    def hashes(self, *inputs: str) -> dict[str, str]:
        """A hash of the contents of each named input. `names` remembers what the user called it."""
        for name in set(inputs) - self._hashes.keys():
            content = getattr(self, name)
            if isinstance(content, Corpus):
                label, content = content.name, dataclasses.astuple(content)[1:]
            else:
                label = getattr(self.grid.fitting, name) or f"default {name}"
            self._hashes[name] = files.digest(content)
            self.names[self._hashes[name]] = label
        return {name: self._hashes[name] for name in inputs}
