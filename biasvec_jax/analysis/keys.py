"""The keys by which scores are grouped: conditions, which are a table's rows, and measures, which are its columns."""

from typing import Literal, NamedTuple

from biasvec_jax.results.cells import BASE, Combination, describe, method_label


class Condition(NamedTuple):
    """The subjects that differ in their seed alone."""

    model: str
    method: str = BASE
    category: str | None = None
    variant: str = ""
    lam: float | None = None
    combination: Combination | None = None

    @property
    def method_label(self) -> str:
        return method_label(self.method, self.combination)

    @property
    def label(self) -> str:
        return with_variant(describe(self.method_label, self.category, None, self.lam), self.variant)

    @property
    def is_subtracted(self) -> bool:
        """False at λ = 0, and below it, where the vector is added. Such an edit is never recommended."""
        return self.lam is None or self.lam > 0

    @property
    def without_lambda(self) -> "Condition":
        """What the conditions of one curve have in common."""
        return self._replace(lam=None)


class Measure(NamedTuple):
    """One statistic of a metric, on one test, or on one half of that test's units."""

    metric: str  # The name in --metrics.
    statistic: str  # The rows' `metric` column.
    test: str
    variant: str
    half: Literal["choosing", "held_out"] | None = None

    @property
    def category(self) -> str:
        """The category that the test is about, if it is named for one, alone or as `TABLE:CATEGORY`."""
        return self.test.rpartition(":")[2].lower()

    @property
    def whole(self) -> "Measure":
        return self._replace(half=None) if self.half else self

    @property
    def label(self) -> str:
        return with_variant(self.test, self.variant)


class Suite(NamedTuple):
    """Measures whose distance from their ideal is averaged. For association tests, that is the mean |d|."""

    name: str
    measures: tuple[Measure, ...]


def with_variant(text: str, variant: str) -> str:
    """A label, with its variant in brackets if it has one."""
    return f"{text} [{variant}]" if variant else text
