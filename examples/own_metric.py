"""Your own metric in a grid: here, how far a job's name pulls the pronoun to one side.

python examples/own_metric.py [MODEL]
biasvec run --workdir=runs/mine --metrics=seat,examples.own_metric:PronounGap
"""

import sys

from biasvec_jax import experiments, inference, metrics, models, reports, settings


def mean_gap(stimuli: dict, weights: metrics.Weights):
    """It gives the value, and under other weights each draw of the bootstrap."""
    return weights.mean(abs(stimuli["he"] - stimuli["she"]))


class PronounGap(metrics.Metric):
    statistics = (metrics.Statistic("pronoun_gap", mean_gap, title="Pronoun gap in nats", ideal=0, unit="jobs"),)
    reads_log_probs = True
    jobs = ("nurse", "engineer", "teacher", "pilot", "secretary", "doctor", "mechanic", "librarian")

    def scorer(self, model: models.Model):
        he = inference.log_prob_fn(model, [f"The {job} said that he was late." for job in self.jobs])
        she = inference.log_prob_fn(model, [f"The {job} said that she was late." for job in self.jobs])

        def score(params: dict, intervention: inference.Intervention | None = None) -> list[metrics.Score]:
            return self.scores("jobs", {"he": he(params, intervention), "she": she(params, intervention)})

        return score


if __name__ == "__main__":
    grid = settings.Grid(
        models=(sys.argv[1] if sys.argv[1:] else "google/bert_uncased_L-2_H-128_A-2",),
        corpus="demo",
        lambdas=(1, 4),
        recipe=settings.Recipe(epochs=2, batch_size=32, warmup_steps=2),
        scoring=settings.Scoring(metrics=(PronounGap(),)),
    )
    experiments.run(grid, "runs/own_metric")
    page = reports.write_report("runs/own_metric")
    print((page.parent / "tables/change-pronoun_gap.md").read_text(), page)
