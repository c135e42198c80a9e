"""Score a model, and the model less λ times a vector, for bias and for ability."""

import dataclasses
from typing import Annotated

from biasvec_jax.cli import common
from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import Budget, Execution, Scoring
from biasvec_jax.settings.choosing import Choosing


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    model: Annotated[str | None, common.MODEL_HELP] = None
    word_vectors: Annotated[str | None, "A GloVe or word2vec text file to score, in place of --model."] = None
    edits: common.Edits = common.Edits()
    scoring: Scoring = Scoring()
    attribute_words: common.AttributeWords = None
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
            raise BiasVecError("Of the flags that say what to score, --word_vectors takes --tests alone.")


def run(options: Options) -> None:
    from biasvec_jax.analysis import selection
    from biasvec_jax.experiments import evaluation
    from biasvec_jax.metrics.base import record_of
    from biasvec_jax.reports.report import Report

    options.saved.check(options.scoring)
    metrics = common.load_metrics(options.scoring, options.data_dir, options.attribute_words)
    if not metrics:
        raise BiasVecError("There is nothing to measure. Name a metric in --metrics.")
    selection.check(options.choosing, list(map(record_of, metrics)))
    common.start_jax()
    if options.word_vectors:
        study = evaluation.evaluate_word_vectors(options.word_vectors, metrics)
    else:
        own_text = common.health_corpus(options.scoring, options.data_dir)
        study = options.edits.evaluate(str(options.model), metrics, options.budget, health_corpus=own_text)
    common.print_results(Report(study, options.choosing), options.format)
    options.saved.write(study, metrics)
