"""The list of cells that a launch will compute. It lets a report tell which cells are missing."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

from biasvec_jax.results.cells import Subject
from biasvec_jax.results.records import MethodRecord, MetricRecord
from biasvec_jax.settings import Choosing
from biasvec_jax.storage.files import Json


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The cells of one launch: every subject under every metric. A sweep has a manifest for each of its points.

    Attributes:
        names: maps the hash of each model and corpus to the name that the user gave.
        sources: maps the hash of each model to the place that it can be loaded from.
        methods: maps the name of each method to its record.
        swept: the names of the settings that were swept.
        heads: maps the hash of each model that has a trained head or sentence-transformers modules to a hash of those.
        notices: warnings about this launch, which a report must show.
        choosing: the fields of `settings.Choosing` that the launch was given.
    """

    subjects: Sequence[Subject]
    metrics: Sequence[MetricRecord]
    names: Mapping[str, str]
    sources: Mapping[str, str] = dataclasses.field(default_factory=dict)
    methods: Mapping[str, MethodRecord] = dataclasses.field(default_factory=dict)
    swept: Sequence[str] = ()
    heads: Mapping[str, str] = dataclasses.field(default_factory=dict)
    notices: Sequence[str] = ()
    choosing: Json = dataclasses.field(default_factory=dict)

    def to_json(self) -> Json:
        return vars(self) | {
            "methods": {name: method._asdict() for name, method in self.methods.items()},
            "metrics": [metric.to_json() for metric in self.metrics],
            "subjects": [subject.to_json() for subject in self.subjects],
        }

    @classmethod
    def from_json(cls, record: Json) -> Self:
        fields = {field.name: record[field.name] for field in dataclasses.fields(cls)}
        fields["subjects"] = list(map(Subject.from_json, record["subjects"]))
        fields["metrics"] = list(map(MetricRecord.from_json, record["metrics"]))
        fields["methods"] = {name: MethodRecord(**method) for name, method in record["methods"].items()}
        return cls(**fields)


def last_choosing(launches: Sequence[Manifest]) -> Choosing:
    """Returns how λ was chosen in the latest of these launches that said so. They must be ordered oldest first."""
    return Choosing(**next((launch.choosing for launch in reversed(launches) if launch.choosing), {}))
