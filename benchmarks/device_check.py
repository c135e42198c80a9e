"""Checks and times one device with no network and no files. `launch/gpu_check.sh` runs it.

The model is a random one of BERT-base's size, and the texts are generated. `--small` shrinks both, to try it on a CPU.
"""

import argparse
import dataclasses
import logging
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import get_args

import jax
import numpy as np
import synthetic

from biasvec_jax import data, inference, metrics, models, training, tuning, vectors
from biasvec_jax.batching import packing
from biasvec_jax.experiments.runner import Launch
from biasvec_jax.models.networks import Encoder
from biasvec_jax.settings import Execution, Grid, Recipe, Scoring
from biasvec_jax.settings.choices import Precision
from biasvec_jax.storage import tensors

# The study of configs/paper.flags.
MODELS, SEEDS, LAMBDAS = 3, 10, (1.0, 10.0, 100.0)
CATEGORY_SIZES = (3938, 3208, 1026, 326, 8498)
GOAL_MINUTES = 15


@dataclasses.dataclass
class Check:
    """`steps` is the length of a short run, and `more_steps` what a long one adds to it."""

    folder: Path
    model: models.Model
    corpus: Path
    tests: list[Path]
    steps: int
    more_steps: int
    failures: int = 0

    def require(self, holds: bool, claim: str) -> None:
        print(f"  {'ok' if holds else 'FAILED':7}{claim}", flush=True)
        self.failures += not holds

    def recipe(self, precision: Precision, steps: int) -> Recipe:
        return Recipe(max_steps=steps, warmup_steps=1, precision=precision)

    def train(self, precision: Precision, steps: int) -> training.Trained:
        trained = training.train(self.model, data.load_corpus(self.corpus), self.recipe(precision, steps))
        jax.block_until_ready(trained.params)
        return trained

    def step_seconds(self, precision: Precision) -> float:
        """What further steps add to a run, host included. The programs must be compiled."""
        short, long = (seconds(self.train, precision, self.steps + more) for more in (0, self.more_steps))
        return (long - short) / self.more_steps

    def time_the_study(self, precision: Precision) -> None:
        """Runs a real grid, and scales its parts to the paper's."""
        print(f"Training and scoring in {precision}", flush=True)
        grid = Grid(
            models=(self.model.name,),
            corpus=str(self.corpus),
            seeds=(0, 1),
            lambdas=LAMBDAS,
            recipe=self.recipe(precision, self.steps),
            scoring=Scoring(tests=tuple(map(str, self.tests)), scoring_precision=precision),
        )
        launch = Launch(grid, self.folder / precision, data.Sources())
        base, first, second = (seconds(launch._run_jobs, [job]) for job in launch.jobs)
        self.require(not launch._failures, "every cell of a grid is scored")
        step = self.step_seconds(precision)
        rest, setup = second - self.steps * step, base + first - second
        steps = MODELS * SEEDS * sum(map(Recipe().steps, CATEGORY_SIZES))
        runs = MODELS * SEEDS * len(CATEGORY_SIZES)
        minutes = [steps * step / 60, runs * rest / 60, MODELS * setup / 60]
        print(
            f"{1000 * step:9.1f} ms for a step of 128 sentences; {minutes[0]:.1f} min for {steps:,}",
            f"{rest:9.1f} s  to store a vector and score {len(LAMBDAS)} λ on it; {minutes[1]:.1f} min for {runs}",
            f"{setup:9.1f} s  to compile and score a base; {minutes[2]:.1f} min for {MODELS}",
            f"  Projected time of the paper's SEAT study: {sum(minutes):.1f} min (goal on an H100: {GOAL_MINUTES}).",
            sep="\n",
            flush=True,
        )

    def check_results(self) -> None:
        print("Results", flush=True)
        model, texts = self.model, data.load_corpus(self.corpus).texts[:4]
        error = np.abs(inference.Embedder(model, texts, "first")(model.params) - embed_on_host(model, texts)).max()
        self.require(error < 1e-4, f"float32 embeddings are within {error:.1e} of the host's")

        full, half = self.train("float32", self.steps), self.train("bfloat16", self.steps)
        with tuning.using(Execution(tuned_for="cpu")):
            singly = self.train("float32", self.steps)
        for other, bound, name in ((singly, 1e-3, "one step at a time"), (half, 0.02, "bfloat16")):
            gap = np.abs(np.divide(other.losses, full.losses) - 1).max()
            self.require(gap < bound, f"losses with {name} are within a share of {gap:.1e} of the usual ones")
        changes = [vectors.diff(run.params, model.params, vectors.kind("kernel")) for run in (full, singly)]
        cosine = float(vectors.cosine(*changes))
        self.require(cosine > 0.999, f"the vector from one step at a time has a cosine of {cosine:.5f} with the usual")

    def compare_precisions(self) -> None:
        """Times one more λ at each `--scoring_precision`, and gives how far that moves an effect size."""
        print("Scoring at each precision", flush=True)
        tests, effects = data.load_tests(self.tests), {}
        for precision in get_args(Precision):
            scorer = metrics.Seat(tests, precision=precision).scorer(self.model)
            effects[precision] = np.array([score.value for score in scorer(self.model.params)])
            took = min(seconds(scorer, self.model.params) for _ in range(3))
            errors = np.abs(effects[precision] - effects["float32"])
            claim = f"{precision:14}{took:7.3f} s; error in d: mean {errors.mean():.1e}, largest {errors.max():.1e}"
            self.require(errors.max() < (1e-3 if precision == "bfloat16x3" else np.inf), claim)

    def check_determinism(self) -> None:
        print("With --deterministic, in bfloat16", flush=True)
        with tuning.using(Execution(tuned_for="accelerator", deterministic=True)):
            hashes = {tensors.fingerprint(self.train("bfloat16", self.steps).params) for _ in range(2)}
            self.require(len(hashes) == 1, "two runs give the same bits")
            print(f"{1000 * self.step_seconds('bfloat16'):9.1f} ms for a step", flush=True)


def embed_on_host(model: models.Model, texts: tuple[str, ...]) -> np.ndarray:
    """The first token's last hidden state, computed by the CPU."""
    sequences = model.tokenizer.encode(texts)
    layout = packing.Layout(sequences, packing.Reads.one_each(sequences, False), [[[at] for at in range(len(texts))]])
    stacked, _ = layout.pack(packing.Shape(len(texts), packing.row_length(sequences.lengths), len(texts)))
    inputs = {"params": model.params["encoder"]}, packing.Batch(*(array[0] for array in stacked))
    return np.asarray(jax.jit(Encoder(model.config).apply)(*jax.device_put(inputs, jax.devices("cpu")[0]))[0])


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def main(small: bool) -> int:
    """Returns the number of checks that failed."""
    sizes, targets = (synthetic.SMALL, [16, 64]) if small else (synthetic.BASE, synthetic.SEAT_TARGETS)
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}", "(small: the times mean nothing)" * small)
    with tempfile.TemporaryDirectory() as name, tuning.using(Execution(tuned_for="accelerator")):
        folder = Path(name)
        check = Check(
            folder,
            models.load(synthetic.write_model(folder / "model", sizes)),
            synthetic.write_corpus(folder / "corpus.txt", sizes, 256 if small else CATEGORY_SIZES[-1]),
            synthetic.write_tests(folder, sizes, targets),
            *((2, 2) if small else (32, 320)),
        )
        check.time_the_study("bfloat16")
        check.time_the_study("float32")
        check.check_results()
        check.compare_precisions()
        check.check_determinism()
    if peak := (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        print(f"The device held at most {peak / 1e9:.1f} GB.")
    return check.failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    logging.getLogger("biasvec_jax").setLevel(logging.ERROR)
    sys.exit(main(parser.parse_args().small))
