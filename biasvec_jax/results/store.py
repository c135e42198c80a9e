"""A workdir: small files, each written atomically and named by a hash of what decides it.

launches/   what each launch expects
cells/      the scores of one subject under one metric
failures/   why a cell has none
fits/       how each training run or projection was made
outlines/   the norms and a sketch of each vector that was subtracted
vectors/    the vectors and projections that are kept
scratch/    checkpoints, and vectors that are still in use
locks/      one for each part of the grid that a process can be working on
"""

import dataclasses
import datetime
import functools
import importlib.metadata
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from biasvec_jax import files, versions
from biasvec_jax.errors import BiasVecError, Damaged
from biasvec_jax.files import Json
from biasvec_jax.results.cells import Cell, Subject
from biasvec_jax.results.scores import Score

log = logging.getLogger(__name__)

_LIBRARIES = ("biasvec_jax", "jax", "jaxlib", "flax", "optax", "transformers", "tokenizers", "numpy", "scikit-learn")
_OURS = ("results.csv", "changes.csv", "report.html", "tables", "figures", "scratch")

Hashes = Mapping[str, str | None]  # The hash of each fit's arrays, by its key.


class Store:
    def __init__(self, workdir: files.StrPath, execution: Json | None = None) -> None:
        """`execution` says how this process computes, and is recorded with what it adds."""
        self.root, self._execution = Path(workdir).expanduser().absolute(), execution

    def check_usable(self) -> None:
        """Refuses a folder that cannot be written, or in which a grid would overwrite someone's files."""
        taken = [name for name in _OURS if (self.root / name).exists()]
        if taken and not (self.root / "launches").is_dir():
            raise BiasVecError(f"{self.root} holds no grid, but it has a {taken[0]}. Choose another --workdir.")
        files.check_output(self.root / "launches", overwrite=True)

    def add_launch(self, manifest: Json) -> None:
        path = self.root / "launches" / f"{files.digest(manifest)}.json"
        files.write(path, versions.stamp("launch", manifest | {"time": _now()}))

    def launches(self) -> list[Json]:
        """The manifests, oldest first."""
        paths = sorted(self.root.glob("launches/*.json"))
        if not paths:
            raise BiasVecError(f"{self.root} holds no grid. Start one with `biasvec run --workdir={self.root}`.")
        try:
            manifests = [versions.unstamp("launch", path.read_bytes(), path) for path in paths]
        except Damaged as error:
            raise Damaged(f"{error} Repeat that launch to write it again, or delete it.") from error
        return sorted(manifests, key=lambda manifest: manifest["time"])

    def fit(self, key: str) -> Json | None:
        return self._read("fit", self.root / "fits" / f"{key}.json")

    def add_fit(self, key: str, record: Json) -> None:
        files.write(self.root / "fits" / f"{key}.json", versions.stamp("fit", record | self._circumstances()))

    def hashes(self, keys: tuple[str, ...]) -> dict[str, str | None]:
        return {key: (self.fit(key) or {}).get("hash") for key in keys}

    def outline(self, subject: Subject, hashes: Hashes) -> Json | None:
        """What is known of the subject's vector, which is the same for every λ."""
        return self._read("outline", self._outline_file(subject, hashes))

    def add_outline(self, subject: Subject, hashes: Hashes, record: Json) -> None:
        record = {"subject": subject.series.to_json(), **record}
        files.write(self._outline_file(subject, hashes), versions.stamp("outline", record))

    def scratch(self, key: str) -> Path:
        return self.root / "scratch" / key

    def kept_file(self, key: str) -> Path:
        return self.root / "vectors" / f"{key}.safetensors"

    def scratch_file(self, key: str) -> Path:
        return self.scratch(key) / "fit.safetensors"

    def fit_file(self, key: str) -> Path | None:
        return next((path for path in (self.kept_file(key), self.scratch_file(key)) if path.exists()), None)

    def cell(self, subject: Subject, metric: Json, hashes: Hashes, stimuli: bool = False) -> Cell:
        """The cell as it stands. Scores made from other arrays than `hashes` do not count."""
        if record := self._read("cell", self._cell_file(subject, metric, hashes)):
            for score in record["scores"]:  # As arrays they take an eighth of the memory.
                lists = score["stimuli"] if stimuli else {}
                score["stimuli"] = {name: np.array(values, np.float32) for name, values in lists.items()}
            return Cell(subject, metric, [Score(**score) for score in record["scores"]])
        failure = self._read("failure", self._failure_file(subject, metric))
        return Cell(subject, metric, failure=failure["cause"] if failure else None)

    def cells(self, launches: list[Json], stimuli: bool) -> Iterator[Cell]:
        """Every cell that these launches expect, once."""
        hashes, seen = functools.cache(self.hashes), set()
        newest = {metric["key"]: metric for launch in launches for metric in launch["metrics"]}
        for launch in launches:
            for subject in map(Subject.from_json, launch["subjects"]):
                for metric in launch["metrics"]:
                    if (subject.key, metric["key"]) not in seen:
                        seen.add((subject.key, metric["key"]))
                        yield self.cell(subject, newest[metric["key"]], hashes(subject.fits), stimuli)

    def add_scores(self, subject: Subject, metric: Json, hashes: Hashes, scores: list[Score]) -> None:
        record = {
            "subject": subject.to_json(),
            "metric": _without_units(metric),
            "fit_hashes": {key: hashes[key] for key in subject.fits},
            **self._circumstances(),
            "scores": [{f.name: getattr(score, f.name) for f in dataclasses.fields(score)} for score in scores],
        }
        files.write(self._cell_file(subject, metric, hashes), versions.stamp("cell", record))
        files.remove(self._failure_file(subject, metric))

    def add_failure(self, subject: Subject, metric: Json, cause: str, traceback: str) -> None:
        record = {
            "subject": subject.to_json(),
            "metric": _without_units(metric),
            "cause": cause,
            "traceback": traceback,
        }
        files.write(self._failure_file(subject, metric), versions.stamp("failure", record | self._circumstances()))

    def _circumstances(self) -> Json:
        return {"time": _now(), "versions": _versions(), "execution": self._execution}

    def _cell_file(self, subject: Subject, metric: Json, hashes: Hashes) -> Path:
        # Training on a GPU is not bit-exact. With the arrays' hashes in the name, no curve mixes two vectors.
        name = files.digest([subject.key, metric["key"], [hashes[key] for key in subject.fits]])
        return self.root / "cells" / name[:2] / f"{name}.json"

    def _outline_file(self, subject: Subject, hashes: Hashes) -> Path:
        name = files.digest([subject.series.key, [hashes[key] for key in subject.fits]])
        return self.root / "outlines" / f"{name}.json"

    def _failure_file(self, subject: Subject, metric: Json) -> Path:
        return self.root / "failures" / f"{files.digest([subject.key, metric['key']])}.json"

    def _read(self, kind: str, path: Path) -> Json | None:
        try:
            return versions.unstamp(kind, path.read_bytes(), path)
        except FileNotFoundError:
            return None
        except Damaged as error:
            log.warning("%s It counts as missing, and a launch makes it again.", error)
            return None


def _without_units(metric: Json) -> Json:
    """They are long, and the launch's manifest has them."""
    return {name: value for name, value in metric.items() if name != "units"}


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat()


@functools.cache
def _versions() -> dict[str, str | None]:
    def version(library: str) -> str | None:
        try:
            return importlib.metadata.version(library)
        except importlib.metadata.PackageNotFoundError:  # As when run from a checkout that is not installed.
            return None

    return {library: version(library) for library in _LIBRARIES}
