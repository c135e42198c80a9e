"""Reads and writes a workdir. Each small file is written atomically, and named by a hash of the inputs behind it.

launches/   the cells that each launch will compute
cells/      the scores of one subject under one metric
failures/   the error of each cell that failed
fits/       how each training run or projection was made
outlines/   the summary of each vector that was subtracted
vectors/    the vectors and projections that are kept
scratch/    checkpoints, and vectors that are still in use
locks/      a lock for each fit or sweep over λ, which a process holds while it works on it
damaged/    files that were found damaged, and have been made again
"""

import contextlib
import dataclasses
import datetime
import functools
import importlib.metadata
import itertools
import logging
import operator
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from biasvec_jax.errors import BiasVecError, Damaged
from biasvec_jax.results import sealed, upgrades
from biasvec_jax.results.cells import Cell, Subject
from biasvec_jax.results.manifest import Manifest, last_choosing
from biasvec_jax.results.records import FitRecord, LeafNorm, MetricRecord, VectorSummary
from biasvec_jax.results.scores import Score
from biasvec_jax.settings import Choosing
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json

log = logging.getLogger(__name__)

_LIBRARIES = ("biasvec_jax", "jax", "jaxlib", "flax", "optax", "transformers", "tokenizers", "numpy", "scikit-learn")
_OURS = ("results.csv", "changes.csv", "verdict.json", "report.html", "tables", "figures", "scratch")

T = TypeVar("T")
Hashes = Mapping[str, str | None]  # The hash of each fit's arrays, by its key.


class Store:
    """Reads and writes the files of one workdir."""

    def __init__(self, workdir: files.StrPath, execution: Json | None = None) -> None:
        """`execution` describes how this process computes, and is recorded with each result that it writes."""
        self.root, self._execution = Path(workdir).expanduser().absolute(), execution
        self._damaged: set[Path] = set()

    def check_usable(self) -> None:
        """Raises an error if the folder is not writable, or if a grid would overwrite files that are not a grid's."""
        taken = [name for name in _OURS if (self.root / name).exists()]
        if taken and not (self.root / "launches").is_dir():
            raise BiasVecError(f"{self.root} holds no grid, but it has a {taken[0]}. Choose another --workdir.")
        files.check_output(self.root / "launches", overwrite=True)

    def add_launch(self, manifest: Manifest) -> None:
        record = manifest.to_json()
        path = self.root / "launches" / f"{files.digest(record)}.json"
        self._write("launch", path, record | {"time": _now()})

    def launches(self) -> list[Manifest]:
        """Returns the manifests, oldest first."""
        paths = self._launch_files()
        if not paths:
            raise BiasVecError(f"{self.root} holds no grid. Start one with `biasvec run --workdir={self.root}`.")
        try:
            timed = [sealed.read("launch", path, _timed_manifest) for path in paths]
        except Damaged as error:
            raise Damaged(f"{error} Repeat that launch to write it again, or delete it.") from error
        return [manifest for _, manifest in sorted(timed, key=operator.itemgetter(0))]

    def intact_launches(self) -> Iterator[Manifest]:
        """Returns the readable manifests in any order, so that a damaged manifest does not block a new launch."""
        return filter(None, (self._read("launch", path, Manifest.from_json) for path in self._launch_files()))

    def last_choosing(self) -> Choosing:
        """Returns how λ was chosen in the latest readable launch that said so. Later launches follow it."""
        intact = filter(None, (self._read("launch", path, _timed_manifest) for path in self._launch_files()))
        return last_choosing([manifest for _, manifest in sorted(intact, key=operator.itemgetter(0))])

    def fit(self, key: str) -> FitRecord | None:
        return self._read("fit", self.root / "fits" / f"{key}.json", _fit_record)

    def add_fit(self, key: str, record: FitRecord) -> None:
        self._write("fit", self.root / "fits" / f"{key}.json", record._asdict() | self._circumstances())

    def hashes(self, keys: Sequence[str]) -> dict[str, str | None]:
        """Returns the hash of each fit's arrays, or None for a fit that has not been made."""
        records = {key: self.fit(key) for key in keys}
        return {key: record.hash if record else None for key, record in records.items()}

    def vector_summary(self, subject: Subject, hashes: Hashes) -> VectorSummary | None:
        """Returns the summary of the subject's vector, which is the same for every λ."""
        return self._read("outline", self._summary_file(subject, hashes), _vector_summary)

    def add_vector_summary(self, subject: Subject, hashes: Hashes, summary: VectorSummary) -> None:
        leaves = [leaf._asdict() for leaf in summary.leaves]
        record = {"subject": subject.without_lambda.to_json(), "leaves": leaves, "sketch": summary.sketch}
        self._write("outline", self._summary_file(subject, hashes), record)

    def scratch(self, key: str) -> Path:
        return self.root / "scratch" / key

    def kept_file(self, key: str) -> Path:
        return self.root / "vectors" / f"{key}.safetensors"

    def scratch_file(self, key: str) -> Path:
        return self.scratch(key) / "fit.safetensors"

    def fit_file(self, key: str) -> Path | None:
        return next((path for path in (self.kept_file(key), self.scratch_file(key)) if path.exists()), None)

    def cell(self, subject: Subject, metric: MetricRecord, hashes: Hashes, stimuli: bool = False) -> Cell:
        """Reads a cell. Scores count only if they were computed from the arrays that `hashes` identifies.

        The per-stimulus scores and bootstrap draws take most of the memory, and only confidence intervals need them.
        They are loaded only if `stimuli` is true.
        """

        def done(record: Json) -> Cell:
            return Cell(subject, metric, [_score(stored, stimuli) for stored in record["scores"]])

        cell = self._read(
            "cell", self._cell_file(subject, metric, hashes), done, upgrades.Context(metric.units, stimuli)
        )
        if cell:
            return cell
        cause = self._read("failure", self._failure_file(subject, metric), operator.itemgetter("cause"))
        return Cell(subject, metric, failure=cause)

    def cells(self, launches: Sequence[Manifest], stimuli: bool) -> Iterator[Cell]:
        """Yields each cell of these launches once. A metric gets its newest description and all launches' labels."""
        metrics: dict[str, MetricRecord] = {}
        for metric in (metric for launch in launches for metric in launch.metrics):
            labels = metrics.get(metric.key, metric).labels | metric.labels
            metrics[metric.key] = dataclasses.replace(metric, labels=labels)
        hashes, seen = functools.cache(self.hashes), set()
        for launch in launches:
            for subject, metric in itertools.product(launch.subjects, launch.metrics):
                if (subject.key, metric.key) not in seen:
                    seen.add((subject.key, metric.key))
                    yield self.cell(subject, metrics[metric.key], hashes(subject.fits), stimuli)

    def add_scores(self, subject: Subject, metric: MetricRecord, hashes: Hashes, scores: Sequence[Score]) -> None:
        record = {
            "subject": subject.to_json(),
            "metric": metric.identity(),
            "fit_hashes": {key: hashes[key] for key in subject.fits},
            **self._circumstances(),
            "scores": [score.to_json() for score in scores],
        }
        self._write("cell", self._cell_file(subject, metric, hashes), record)
        files.remove(self._failure_file(subject, metric))

    def add_failure(self, subject: Subject, metric: MetricRecord, cause: str, traceback: str) -> None:
        record = {"subject": subject.to_json(), "metric": metric.identity(), "cause": cause, "traceback": traceback}
        self._write("failure", self._failure_file(subject, metric), record | self._circumstances())

    def set_aside(self, path: Path) -> Path:
        """Moves a damaged file to damaged/, and returns its new path."""
        target = self.root / "damaged" / f"{path.parent.name}-{path.stem}-{uuid.uuid4().hex[:8]}{path.suffix}"
        target.parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # Another shard has moved it.
            path.rename(target)
        return target

    def _launch_files(self) -> list[Path]:
        """Lists the manifests without hidden files, because copying on macOS leaves a `._NAME` beside each file."""
        return sorted(self.root.glob("launches/[!.]*.json"))

    def _circumstances(self) -> Json:
        return {"time": _now(), "versions": _versions(), "execution": self._execution}

    def _cell_file(self, subject: Subject, metric: MetricRecord, hashes: Hashes) -> Path:
        # Training on a GPU is not bit-exact. Hashing the arrays stops a sweep over λ from mixing two vectors.
        name = files.digest([subject.key, metric.key, [hashes[key] for key in subject.fits]])
        return self.root / "cells" / name[:2] / f"{name}.json"

    def _summary_file(self, subject: Subject, hashes: Hashes) -> Path:
        name = files.digest([subject.without_lambda.key, [hashes[key] for key in subject.fits]])
        return self.root / "outlines" / f"{name}.json"

    def _failure_file(self, subject: Subject, metric: MetricRecord) -> Path:
        return self.root / "failures" / f"{files.digest([subject.key, metric.key])}.json"

    def _read(
        self, kind: str, path: Path, build: Callable[[Json], T], context: upgrades.Context | None = None
    ) -> T | None:
        """Returns None if the file is missing or damaged. It never writes, so a read-only store can be read."""
        try:
            return sealed.read(kind, path, build, context)
        except FileNotFoundError:
            return None
        except Damaged as error:
            if path not in self._damaged:
                log.warning("%s It counts as missing. A launch moves it to damaged/, and makes it again.", error)
            self._damaged.add(path)
            return None

    def _write(self, kind: str, path: Path, record: Json) -> None:
        if path in self._damaged:
            self.set_aside(path)
            self._damaged.remove(path)
        sealed.write(kind, path, record)


def _timed_manifest(record: Json) -> tuple[str, Manifest]:
    return record["time"], Manifest.from_json(record)


def _fit_record(record: Json) -> FitRecord:
    return FitRecord(**{name: record[name] for name in FitRecord._fields if name in record})


def _vector_summary(record: Json) -> VectorSummary:
    return VectorSummary([LeafNorm(**leaf) for leaf in record["leaves"]], record["sketch"])


def _score(stored: Json, with_stimuli: bool) -> Score:
    if not with_stimuli:
        return Score.from_json(stored | {"stimuli": {}, "bootstrap": None, "outputs": {}})
    if stored["bootstrap"]:  # Confidence intervals then need only the bootstrap draws.
        return Score.from_json(stored | {"stimuli": {}})
    return Score.from_json(stored)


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
