"""Brings what earlier releases stored up to today's format, as it is read. No other module knows of old formats.

Files are never rewritten, so a store can be read-only. Each step below describes one old format and never changes.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from biasvec_jax.data.datasets.association import suites_among
from biasvec_jax.results import chance, statistics
from biasvec_jax.results.statistics import Statistic, Stimuli, Weights
from biasvec_jax.storage import versions
from biasvec_jax.storage.files import Json, StrPath


class Context(NamedTuple):
    """What the upgrade of a cell needs besides the cell's own file.

    Attributes:
        units: those of the cell's metric, which its launch records.
        needs_intervals: whether the reader will use the bootstraps, which are slow to draw.
    """

    units: Mapping[str, Sequence[str]] = {}
    needs_intervals: bool = False


def read(kind: str, text: str | bytes, path: StrPath, context: Context | None = None) -> Json:
    """Returns the record in a stamped text of any version, in today's format. `path` is where the text came from."""
    record, version = versions.unstamp(kind, text, path)
    for step in STEPS.get(kind, ())[version - 1 :]:
        record = step(record, context or Context())
    return record


def _effect_size(targets: Stimuli, first: Weights, second: Weights) -> np.ndarray:
    x, y = targets["targ1"], targets["targ2"]
    centre, n, m = np.concatenate([x, y]).mean(), len(x), len(y)
    mean_x, mean_y = first.mean(x - centre), second.mean(y - centre)
    squares = n * first.mean((x - centre) ** 2) + m * second.mean((y - centre) ** 2)
    return (mean_x - mean_y) / np.sqrt((squares - (n * mean_x + m * mean_y) ** 2 / (n + m)) / (n + m - 1))


def _wins(fills: Stimuli, terms: Weights, first: str = "stereotype", second: str = "anti") -> np.ndarray:
    return 100 * terms.mean_over_units(fills[first] > fills[second])


def _language_score(fills: Stimuli, terms: Weights) -> np.ndarray:
    return (_wins(fills, terms, "stereotype", "unrelated") + _wins(fills, terms, "anti", "unrelated")) / 2


def _icat(fills: Stimuli, terms: Weights) -> np.ndarray:
    return _language_score(fills, terms) * (1 - np.abs(_wins(fills, terms) / 50 - 1))


def _loss(texts: Stimuli, weights: Weights) -> np.ndarray:
    return weights.sum(texts["loss"]) / weights.sum(texts["tokens"])


def _percentage(name: str, compute: Callable[..., np.ndarray], title: str, ideal: float, unit: str) -> Statistic:
    return Statistic(name, compute, title=title, ideal=ideal, unit=unit, format=".2f")


# Version 1 had only these metrics, and stored neither their descriptions nor their bootstraps.
_STATISTICS_OF_VERSION_1: Mapping[str, Sequence[Statistic]] = {
    "collapse": [Statistic("lm_loss", _loss), Statistic("embedding_spread")],
    "seat": [Statistic("seat", _effect_size, title="Effect size", ideal=0, unit="words", sets=("targ1", "targ2"))],
    "crows": [_percentage("crows", functools.partial(_wins, first="more", second="less"), "CrowS-Pairs", 50, "pairs")],
    "stereoset": [
        _percentage("stereoset_ss", _wins, "StereoSet stereotype score", 50, "target terms"),
        _percentage("stereoset_lm", _language_score, "StereoSet language-model score", 100, "target terms"),
        _percentage("stereoset_icat", _icat, "StereoSet ICAT", 100, "target terms"),
    ],
    "perplexity": [
        Statistic(
            "perplexity",
            lambda *texts: np.exp(_loss(*texts)),
            title="Perplexity or pseudo-perplexity",
            ideal=1,
            format=".4g",
        )
    ],
    "glue": [Statistic("glue_score", title="GLUE", ideal=1, unit="fine-tuning seeds")],
}
_PERCENTAGES = "crows pairs stereoset_ss stereoset_lm stereoset_icat winobias winogender agreement".split()
_ADDING_METHODS = "cda rewrite remove dropout continued project_all project_words".split()
_OLD_INLP = (
    "This store has inlp fits on whole sentences, which is not bias-bench's rule. Repeat their launch to add fits "
    "that follow it; the old ones then have the variant inlp_sentences=whole."
)


def _cell_from_1(cell: Json, context: Context) -> Json:
    """Version 1 kept only the stimuli. Reports need only the base's chance level, and all cells' would take minutes."""
    described = {statistic.name: statistic for statistic in _STATISTICS_OF_VERSION_1.get(cell["metric"]["name"], ())}
    for score in cell["scores"]:
        units, statistic, bootstrap = context.units.get(score["test"]), described.get(score["metric"]), None
        if statistic and context.needs_intervals and score["value"] is not None:
            bootstrap = statistics.bootstrap_of(statistic, score["test"], score["stimuli"], units)
        score["bootstrap"] = bootstrap and bootstrap.to_json()
        if (cell["subject"]["method"], score["metric"]) == ("base", "seat") and score["stimuli"]:
            score["details"] |= chance.columns(score["value"], score["stimuli"], units)
    return cell


def _launch_from_1(launch: Json, _: Context) -> Json:
    """Version 1 had only built-in methods and metrics, and no sweeps."""
    names = {subject["method"].partition(":")[0] for subject in launch["subjects"]}
    controls = {"anti", "unrelated", "random", "continued"}
    for metric in launch["metrics"]:
        metric["statistics"] = [one.description() for one in _STATISTICS_OF_VERSION_1.get(metric["name"], ())]
    methods = {name: {"is_control": name in controls, "settings": []} for name in names}
    return launch | {"methods": methods, "swept": [], "notices": [_OLD_INLP] if "inlp" in names else []}


def _launch_from_2(launch: Json, _: Context) -> Json:
    """Version 2 did not say which method a control belongs to, nor which methods are built in."""
    owners = {
        **dict.fromkeys(("anti", "unrelated", "random"), ("bias_vector",)),
        **dict.fromkeys(("fair_shuffled", "fair_random"), ("fair",)),
        "fair_embeddings_random": ("fair_embeddings",),
        "continued": ("cda", "rewrite", "remove", "dropout"),
    }
    others = "base bias_vector contrast fair fair_embeddings inlp leace sentence_debias self_debias".split()
    for name, method in launch["methods"].items():
        method |= {"control_of": owners.get(name, ()), "is_built_in": name in (*owners, *others, *_ADDING_METHODS)}
    return {"heads": {}} | launch


def _launch_from_3(launch: Json, _: Context) -> Json:
    """Up to version 3, only the metric `seat` had suites and a chance level, and its record did not say so.

    Nor did a statistic have bounds.
    """
    for metric in launch["metrics"]:
        for statistic in metric["statistics"]:
            statistic |= {"bounds": statistics.PERCENTAGE} if statistic["name"] in _PERCENTAGES else {}
            statistic |= {"title": "SEAT"} if metric["name"] == "seat" else {}
        if metric["name"] == "seat":
            metric |= {"suites": suites_among(list(metric["data"])), "chance_column": chance.COLUMN}
    return {"notices": [], "choosing": {}} | launch


def _vector_from_1(vector: Json, _: Context) -> Json:
    """Version 1 did not mark the change that a baseline made, which is added to the base and not subtracted."""
    if vector["provenance"].get("method") in _ADDING_METHODS:
        vector["provenance"]["is_added"] = True
    return vector


# For each kind of file, the steps from version 1 to 2, from 2 to 3, and so on. A cached tokenizer needs none, because
# its version is a part of its file's name.
STEPS: Mapping[str, Sequence[Callable[[Json, Context], Json]]] = {
    "launch": (_launch_from_1, _launch_from_2, _launch_from_3),
    "cell": (_cell_from_1,),
    "vector": (_vector_from_1,),
}
