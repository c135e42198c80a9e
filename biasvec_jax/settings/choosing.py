"""The settings by which the best edit is chosen."""

import dataclasses
from typing import Annotated

from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings.checks import require_instance, require_types


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choosing:
    """How the best edit is chosen: by which measure of bias, and on which of its tests.

    A store remembers what its launches were given, and uses that for whatever is left unset later.
    """

    choose_tests: Annotated[
        tuple[str, ...],
        "The SEAT tests or suites on which λ is chosen. The rest are held out. Unset, alternate tests choose.",
    ] = ()
    choose_by: Annotated[
        str | None,
        "The rows' metric whose distance from its ideal chooses λ, as crows or stereoset_ss. Half of its stimuli are "
        "held out. Unset, audit_relative_spread, task_flip_rate, seat or another measure of bias that was scored.",
    ] = None
    choose_per_category: Annotated[
        bool | None,
        "Choose an edit for each category, on that category's own tests. Unset, this is done if several were trained.",
    ] = None

    def __post_init__(self) -> None:
        require_types(self)
        require_instance("choose_by", self.choose_by, str)
        if self.choose_tests and self.choose_by not in (None, "seat"):
            raise BiasVecError(f"--choose_tests names tests of seat, and cannot go with --choose_by={self.choose_by}.")

    def over(self, earlier: "Choosing") -> "Choosing":
        """Returns these settings, with the `earlier` ones wherever these are unset."""
        measure = self if self.choose_by or self.choose_tests else earlier
        per_category = earlier.choose_per_category if self.choose_per_category is None else self.choose_per_category
        return dataclasses.replace(measure, choose_per_category=per_category)
