"""Keeps the folders of the machine that wrote a report out of its page and its figures, which people pass on."""

import os
import re
from collections.abc import Callable
from pathlib import PurePath

from biasvec_jax.results.study import Study

_FOLDERS = re.compile(r"(?<![\w.:/])/(?:[^\s/]+/)+")


def shortener(study: Study) -> Callable[[str], str]:
    """Returns a function that replaces each absolute path of a model or of data by the shortest end that is unique."""
    settings = [*(subject.settings for subject in study.subjects), *(metric.settings for metric in study.metrics)]
    texts = {*study.names.values(), *(test for metric in study.metrics for test in metric.data)}
    texts |= {value for some in settings for value in some.values() if isinstance(value, str)}
    paths = {part.rstrip("/") for text in texts for part in (text, *re.split(r"[,+]", text)) if os.path.isabs(part)}
    short = {path: _unique_end(path, paths | set(study.names.values())) for path in filter(None, paths)}
    if not short:
        return str
    pattern = re.compile("|".join(map(re.escape, sorted(short, key=len, reverse=True))))
    return lambda text: pattern.sub(lambda path: short[path[0]], text)


def without_folders(message: str) -> str:
    """Shortens every absolute path in an error message to its last part."""
    return _FOLDERS.sub("", message)


def _unique_end(path: str, others: set[str]) -> str:
    parts = PurePath(path).parts[1:]
    ends = ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)]
    rivals = [f"/{other.rstrip('/')}" for other in others if other.rstrip("/") != path]
    return next((end for end in ends if not any(rival.endswith(f"/{end}") for rival in rivals)), ends[-1])
