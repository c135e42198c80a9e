"""What a store says about metrics, methods, fits and vectors, so that a report needs none of their code."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from biasvec_jax.results.statistics import Statistic
from biasvec_jax.storage.files import Json


@dataclasses.dataclass(frozen=True, eq=False)
class MetricRecord:
    """A metric as a launch ran it. `metrics.Metric` describes the fields.

    Attributes:
        key: a hash of the name, data, settings and replicate.
        statistics: read from a store, they have no `compute`.
        labels: the swept settings that chose its data, and so are not among its `settings`.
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
        """The fields that decide a score. Each cell repeats them."""
        return {name: getattr(self, name) for name in ("name", "key", "data", "settings", "replicate")}

    def to_json(self) -> Json:
        return vars(self) | {"statistics": [statistic.description() for statistic in self.statistics]}

    @classmethod
    def from_json(cls, record: Json) -> Self:
        fields: Json = record | {"statistics": [Statistic(**described) for described in record["statistics"]]}
        return cls(**fields)


class MethodRecord(NamedTuple):
    """A method as a launch ran it.

    Attributes:
        is_control: whether it is only there to be compared with.
        settings: the names of the settings that are its own, and that no other method has.
        control_of: the methods that a control is compared with. With none, it is compared with all.
        is_built_in: whether its name alone loads it.
        recorded_as: the setting that each of its own flags sets, where that has a shared name. For example,
            `fair_learning_rate` is recorded as `learning_rate`.
    """

    is_control: bool = False
    settings: Sequence[str] = ()
    control_of: Sequence[str] = ()
    is_built_in: bool = False
    recorded_as: Mapping[str, str] = {}


class FitRecord(NamedTuple):
    """A vector or a projection, which need not have been kept.

    Attributes:
        kind: `vector` or `projection`.
        hash: of its arrays.
        provenance: how it was made. That of a training run has its `losses`.
        norm: of a vector, without LayerNorm.
        versions: of the libraries that made it.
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
    """What a report needs of a vector that was subtracted: each leaf's norm, and a count sketch of the whole."""

    leaves: Sequence[LeafNorm]
    sketch: Sequence[float | None]
