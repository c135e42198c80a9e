"""The flags that say how a report chooses among the edits. Like `settings`, it imports nothing slow."""

import dataclasses
from typing import Annotated

from biasvec_jax.errors import BiasVecError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choosing:
    """How a report chooses among the edits. Each annotation's text is also the flag's help."""

    choose_tests: Annotated[
        tuple[str, ...], "The SEAT tests or suites on which λ is chosen; the rest are held out. Unset, every second."
    ] = ()
    choose_by: Annotated[
        str | None,
        "The rows' metric whose distance from its ideal chooses λ, as crows or stereoset_ss. Half of its stimuli are "
        "held out. Unset, task_flip_rate, seat or another measure of bias that was scored.",
    ] = None
    choose_per_category: Annotated[bool, "Choose an edit for each category, on that category's own tests."] = False

    def __post_init__(self) -> None:
        if self.choose_tests and self.choose_by not in (None, "seat"):
            raise BiasVecError(f"--choose_tests names tests of seat, and cannot go with --choose_by={self.choose_by}.")
