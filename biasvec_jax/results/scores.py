"""One measured number."""

import base64
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from biasvec_jax.storage.files import Json


class Bootstrap(NamedTuple):
    """How a value moves when its stimuli are resampled. With this in the store, a report needs no metric's code.

    Attributes:
        deviations: [B] float32, each draw's value minus the sample's.
        units: [U] uint32, hashes of the units whose number gives the degrees of freedom.
        halves: the same statistic on each half of the units, if it has an ideal and there are enough of them.
    """

    deviations: np.ndarray
    units: np.ndarray
    halves: "Halves | None" = None

    def to_json(self) -> Json:
        """As text, the arrays would take three times the room and most of a report's time."""
        arrays = {"deviations": self.deviations.astype("<f4"), "units": self.units.astype("<u4")}
        record: Json = {name: base64.b64encode(array.tobytes()).decode() for name, array in arrays.items()}
        halves = self.halves
        return record | {"halves": halves and halves._asdict() | {"bootstrap": halves.bootstrap.to_json()}}

    @classmethod
    def from_json(cls, record: Json) -> "Bootstrap":
        deviations, units = base64.b64decode(record["deviations"]), base64.b64decode(record["units"])
        stored = record.get("halves")
        halves = stored and Halves(stored["choosing"], stored["held_out"], cls.from_json(stored["bootstrap"]))
        return cls(np.frombuffer(deviations, "<f4"), np.frombuffer(units, "<u4"), halves)


class Halves(NamedTuple):
    """A statistic on the units that choose λ, and on those that are held out. `bootstrap` is that of the second."""

    choosing: float
    held_out: float
    bootstrap: Bootstrap


@dataclasses.dataclass(frozen=True)
class Score:
    """A metric's value on one test. What is undefined is None, never NaN.

    Attributes:
        metric: the name of the statistic, and the `metric` column of its row.
        test: the name of the data that it was computed on.
        value: the statistic's value.
        p_value: where the metric has a test of its own.
        details: further columns of the row.
        stimuli: sequences with a number for each sentence or pair, from which the value can be computed again.
        bootstrap: is filled in when the score is stored.
        outputs: what the model answered, as a list for each name. They are stored, and never computed with.
    """

    metric: str
    test: str
    value: float | None
    p_value: float | None = None
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    stimuli: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    bootstrap: Bootstrap | None = dataclasses.field(default=None, repr=False, compare=False)
    outputs: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def to_json(self) -> Json:
        """Returns it as plain values, whichever kind of number or array a scorer gave."""
        return {
            "metric": self.metric,
            "test": self.test,
            "value": defined(self.value),
            "p_value": defined(self.p_value),
            "details": {name: _plain(value) for name, value in self.details.items()},
            "stimuli": {name: _plain(values) for name, values in self.stimuli.items()},
            "bootstrap": self.bootstrap and self.bootstrap.to_json(),
            "outputs": {name: _plain(values) for name, values in self.outputs.items()},
        }

    @classmethod
    def from_json(cls, record: Json) -> Self:
        """Returns the score that `to_json` gave `record` for."""
        bootstrap = record.get("bootstrap")
        fields: Json = record | {"bootstrap": bootstrap and Bootstrap.from_json(bootstrap)}
        return cls(**fields)


def defined(value: Any) -> float | None:
    """A number as a float, or None if it is not finite."""
    return float(value) if value is not None and math.isfinite(value) else None


def compact(values: Any) -> list[Any]:
    """An array as a list for JSON, with no more digits than float32 computed."""
    if values.dtype.kind != "f":
        return values.tolist()
    return [float(f"{value:.8g}") if math.isfinite(value) else None for value in values.tolist()]


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return defined(value) if isinstance(value, float) else value
