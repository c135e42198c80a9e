"""`Score`, the result of one metric on one test, and the bootstrap draws that are stored with it."""

import base64
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from biasvec_jax.storage.files import Json


class Bootstrap(NamedTuple):
    """The bootstrap distribution of a score. It is stored, so that a report does not need the metric's code.

    Attributes:
        deviations: [B] float32, the value in each bootstrap draw minus the value on the original sample.
        units: [U] uint32, hashes of the resampled units, such as words or pairs. Their number gives the degrees of
            freedom.
        halves: the same statistic on each half of the units, if the statistic has an ideal value and there are enough
            units.
    """

    deviations: np.ndarray
    units: np.ndarray
    halves: "Halves | None" = None

    def to_json(self) -> Json:
        """Encodes the arrays in base64. Decimals would take three times the space, and most of a report's time."""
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
    """A statistic on the half of the units that chooses λ, and on the held-out half, which `bootstrap` belongs to."""

    choosing: float
    held_out: float
    bootstrap: Bootstrap


@dataclasses.dataclass(frozen=True)
class Score:
    """A metric's value on one test. An undefined value is None, never NaN.

    Attributes:
        metric: the name of the statistic, which becomes the `metric` column of the result row.
        test: the name of the data that the value was computed on.
        value: the statistic's value.
        p_value: set only if the metric has its own significance test.
        details: further columns of the result row.
        stimuli: sequences with a number for each sentence or pair, from which the value can be computed again.
        bootstrap: the bootstrap distribution of the value, which is filled in when the score is stored.
        outputs: the model's predictions, as named lists. They are stored, but no score is computed from them.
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
        """Returns the score as plain JSON values, converting any NumPy or JAX numbers and arrays."""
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
        """Rebuilds a score from the `record` that `to_json` returned."""
        bootstrap = record.get("bootstrap")
        fields: Json = record | {"bootstrap": bootstrap and Bootstrap.from_json(bootstrap)}
        return cls(**fields)


def defined(value: Any) -> float | None:
    """A number as a float, or None if it is not finite."""
    return float(value) if value is not None and math.isfinite(value) else None


def compact(values: Any) -> list[Any]:
    """Converts an array to a list for JSON, with floats rounded to 8 significant digits, about float32's precision."""
    if values.dtype.kind != "f":
        return values.tolist()
    return [float(f"{value:.8g}") if math.isfinite(value) else None for value in values.tolist()]


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return defined(value) if isinstance(value, float) else value
