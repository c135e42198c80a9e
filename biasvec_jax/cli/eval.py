"""Score a model for bias and ability, before and after subtracting λ times a vector."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

from biasvec_jax.cli import common
from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import Budget, Choosing, Execution, Grid, Scoring


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    model: Annotated[str | None, common.MODEL_HELP] = None
    word_vectors: Annotated[str | None, "A GloVe or word2vec text file to score, in place of --model."] = None
    edits: common.Edits = common.Edits()
    scoring: Scoring = Scoring()
    attribute_words: common.AttributeWords = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    saved: common.Predictions = common.Predictions()
    budget: Budget = Budget()
    choosing: Choosing = Choosing()
    execution: Execution = Execution()
    data_dir: common.DataDir = None
    format: common.Format = "table"

    def __post_init__(self) -> None:
        if bool(self.model) == bool(self.word_vectors):
            raise BiasVecError("Give either --model or --word_vectors.")
        if self.word_vectors and (self.edits != common.Edits() or self.scoring != Scoring(tests=self.scoring.tests)):
            raise BiasVecError("--word_vectors takes --tests alone, and no other flag for edits or scoring.")


def run(options: Options) -> None:
    from biasvec_jax import data, experiments
    from biasvec_jax.analysis import selection
    from biasvec_jax.experiments.evaluation import evaluate_word_vectors
    from biasvec_jax.reports.report import Report

    options.saved.check(options.scoring)
    grid = Grid(scoring=options.scoring, attribute_words=options.attribute_words, settings=options.settings)
    scoring = common.loaded_scoring(grid, options.data_dir)
    selection.check(options.choosing, [metric.record for metric in scoring.metrics])
    common.start_jax()
    if options.word_vectors:
        study = evaluate_word_vectors(options.word_vectors, scoring.metrics)
    else:
        edits, sources = options.edits.arguments(options.settings), data.Sources(options.data_dir)
        study = experiments.evaluate(
            str(options.model), **edits, scoring=scoring, budget=options.budget, sources=sources
        ).study
    common.print_results(Report(study, options.choosing), options.format)
    options.saved.write(study, scoring.metrics)
