"""Stored descriptions of metrics, methods, fits and vectors, so that a report does not need their code."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from biasvec_jax.results.statistics import Statistic
from biasvec_jax.storage.files import Json


@dataclasses.dataclass(frozen=True, eq=False)
class MetricRecord:
    """The description of a metric, as a launch ran it. See `metrics.Metric` for the other fields.

    Attributes:
        key: a hash of the name, data, settings and replicate.
        statistics: the metric's statistics. When they are read from a store, their `compute` is None.
        labels: the swept settings that selected the metric's data, and so are not among its `settings`.
    """

    name: str
    key: str
    data: Mapping[str, str]
    settings: Json = dataclasses.field(default_factory=dict)
    replicate: Json = dataclasses.field(default_factory=dict)
    units: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    statistics: Sequence[Statistic] = ()
    suites: Mapping[str, Sequence[str]] | None = None
    chance_column: str | None = None
    labels: Json = dataclasses.field(default_factory=dict)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MetricRecord) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def identity(self) -> Json:
        """Returns the fields that determine a score. They are also stored in each cell's file."""
        return {name: getattr(self, name) for name in ("name", "key", "data", "settings", "replicate")}

    def to_json(self) -> Json:
        return vars(self) | {"statistics": [statistic.description() for statistic in self.statistics]}

    @classmethod
    def from_json(cls, record: Json) -> Self:
        fields: Json = record | {"statistics": [Statistic(**described) for described in record["statistics"]]}
        return cls(**fields)


class MethodRecord(NamedTuple):
    """The description of a method, as a launch ran it.

    Attributes:
        is_control: whether the method is a control, which is compared with but never recommended.
        settings: the names of the settings that only this method has.
        control_of: the methods that a control is compared with. If it is empty, the control is compared with all.
        is_built_in: whether the method can be loaded by its name alone.
        recorded_as: maps the method's own flags to the shared settings that they are stored as. For example,
            `fair_learning_rate` is recorded as `learning_rate`.
        description: one sentence that says what the method does.
    """

    is_control: bool = False
    settings: Sequence[str] = ()
    control_of: Sequence[str] = ()
    is_built_in: bool = False
    recorded_as: Mapping[str, str] = {}
    description: str = ""


class FitRecord(NamedTuple):
    """The description of a vector or a projection. It stays in the store even if the arrays are deleted.

    Attributes:
        kind: `vector` or `projection`.
        hash: the hash of the arrays.
        provenance: how the arrays were made. For a training run, it includes the `losses`.
        norm: a vector's norm, without the LayerNorm weights.
        versions: the versions of the libraries that made the arrays.
    """

    kind: str
    hash: str
    provenance: Json
    norm: float | None = None
    versions: Mapping[str, str | None] | None = None


class LeafNorm(NamedTuple):
    path: str
    kind: str
    layer: int | None
    norm: float


class VectorSummary(NamedTuple):
    """The norm of each array of a vector, and a count sketch from which a report estimates cosine similarities."""

    leaves: Sequence[LeafNorm]
    sketch: Sequence[float | None]
