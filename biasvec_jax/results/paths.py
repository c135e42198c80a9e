"""Keeps the folders of the machine out of reports, figures and model cards, which people pass on."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import PurePath

from biasvec_jax.results.study import Study

_FOLDERS = re.compile(r"(?<![\w.:/])/(?:[^\s/]+/)+")


def shortener(study: Study | None, other_names: Iterable[object] = ()) -> Callable[[str], str]:
    """Returns a function that replaces each absolute path of a model or of data by the shortest end that is unique."""
    names = {*(study.names.values() if study else ()), *map(str, other_names)}
    texts = names | (_tests_and_settings(study) if study else set())
    paths = {part.rstrip("/") for text in texts for part in (text, *re.split(r"[,+]", text)) if os.path.isabs(part)}
    short = {path: _unique_end(path, paths | names) for path in filter(None, paths)}
    if not short:
        return str
    pattern = re.compile("|".join(map(re.escape, sorted(short, key=len, reverse=True))))
    return lambda text: pattern.sub(lambda path: short[path[0]], text)


def without_folders(message: str) -> str:
    """Shortens every absolute path in an error message to its last part."""
    return _FOLDERS.sub("", message)


def _tests_and_settings(study: Study) -> set[str]:
    settings = [*(subject.settings for subject in study.subjects), *(metric.settings for metric in study.metrics)]
    values = {value for some in settings for value in some.values() if isinstance(value, str)}
    return values | {test for metric in study.metrics for test in metric.data}


def _unique_end(path: str, others: set[str]) -> str:
    parts = PurePath(path).parts[1:]
    ends = ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)]
    rivals = [f"/{other.rstrip('/')}" for other in others if other.rstrip("/") != path]
    return next((end for end in ends if not any(rival.endswith(f"/{end}") for rival in rivals)), ends[-1])
