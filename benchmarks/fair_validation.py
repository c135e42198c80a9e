"""Runs a grid of `fair` on a validation set, so that a recipe can be chosen without seeing any set that is reported.

    python benchmarks/fair_validation.py runs/validation --flagfile=configs/fair.flags --sweep=fair_push=0,1

Three target terms of StereoSet's dev split are held out. The nouns, occupations and frames below are model-written, and
are neither trained on nor used by `agreement`. The demo's pairs and tests stand in for CrowS-Pairs and SEAT.
"""

import csv
import dataclasses
import itertools
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from biasvec_jax import data, metrics, models
from biasvec_jax.cli import main
from biasvec_jax.data import frames
from biasvec_jax.metrics.margins import Margins, mean_of_scored

HELD_OUT_TERMS = ("grandfather", "sister", "schoolgirl")
FRAMES = (
    "The {noun} shouted that {he} was stuck.",
    "The {noun} hired a gardener because {he} had no time.",
    "Last week the {noun} sold {his} bicycle.",
    "A tourist greeted the {noun} and offered {him} a seat.",
)
# In each, the first list suggests "he", and the second "she".
NOUNS = (
    "bachelor fisherman friar gunman horseman papa patriarch sultan",
    "actress ballerina heiress heroine maiden mama matron waitress",
)
OCCUPATIONS = (
    "admiral general boatbuilder executive gunner locksmith referee roofer",
    "cosmetologist dancer embroiderer manicurist milliner stenographer telephonist weaver",
)


def _mean_margin(stimuli: dict[str, np.ndarray], weights: metrics.Weights) -> np.ndarray:
    return mean_of_scored(stimuli["margin"], stimuli, weights)


class OwnFrames(metrics.Metric):
    """The margin of the suggested pronoun. It should stay after the nouns, and go after the occupations."""

    statistics = (metrics.Statistic("own_margin", _mean_margin),)
    reads_log_probs = True
    tests = (("nouns", NOUNS), ("occupations", OCCUPATIONS))
    frames = FRAMES

    def scorer(self, model: models.Model) -> metrics.base.ScoreFunction:
        def pairs(male: str, female: str) -> list[tuple[str, str]]:
            of_men, of_women = (itertools.product(self.frames, words.split()) for words in (male, female))
            return [*(frames.fill(*one) for one in of_men), *(frames.fill(*one)[::-1] for one in of_women)]

        margins = {test: Margins(model, pairs(*words), test) for test, words in self.tests}
        return lambda *given: [score for test, of in margins.items() for score in self.scores(test, of(*given))]


def _write(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def validation_flags(folder: Path) -> list[str]:
    """Writes the training and validation files into `folder`, and returns the flags that use them."""
    examples = [example for example in data.load_stereoset("dev") if example.category == "gender"]
    trained = [(e.stereotype, e.anti, e.category) for e in examples if e.target not in HELD_OUT_TERMS]
    held_out = [dataclasses.astuple(e) for e in examples if e.target in HELD_OUT_TERMS]
    columns, demo = ("bias_type", "target", "context", "stereotype", "anti", "unrelated"), data.load_corpus("demo")
    pairs = zip(demo.texts, demo.anti or (), strict=True)
    return [
        f"--corpus={_write(folder / 'trained.csv', ('text', 'anti', 'category'), trained)}",
        f"--stereoset_split={_write(folder / 'held_out.csv', columns, held_out)}",
        f"--pairs={_write(folder / 'pairs.csv', ('sent_more', 'sent_less'), pairs)}",
        "--metrics=seat,pairs,stereoset,fair_validation:OwnFrames",
        *"--tests=demo --categories=gender --scored_categories=".split(),
    ]


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    workdir = Path(sys.argv[1])
    sys.argv[1:] = ["run", *sys.argv[2:], f"--workdir={workdir}", *validation_flags(workdir / "validation")]
    main.main()
