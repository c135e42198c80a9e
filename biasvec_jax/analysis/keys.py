"""The keys by which scores are grouped. Conditions are the rows of a table, and measures are its columns."""

from typing import Literal, NamedTuple

from biasvec_jax.results.cells import BASE, Combination, describe, method_label


class Condition(NamedTuple):
    """A base model or one edit of it, over all seeds, such as `bias_vector(gender, λ=10)` on BERT."""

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
        """False if λ is 0, or negative so that the vector is added. Such an edit is never recommended."""
        return self.lam is None or self.lam > 0

    @property
    def without_lambda(self) -> "Condition":
        """The key of the condition's curve, which is its sweep over λ."""
        return self._replace(lam=None)


class Measure(NamedTuple):
    """One statistic of a metric on one test, or on half of the test's units (its words or sentence pairs)."""

    metric: str  # The name in --metrics.
    statistic: str  # The `metric` column of the result rows.
    test: str
    variant: str
    half: Literal["choosing", "held_out"] | None = None

    @property
    def category(self) -> str:
        """The bias category of a test that is named `CATEGORY` or `TABLE:CATEGORY`."""
        return self.test.rpartition(":")[2].lower()

    @property
    def whole(self) -> "Measure":
        return self._replace(half=None) if self.half else self

    @property
    def label(self) -> str:
        return with_variant(self.test, self.variant)


class Suite(NamedTuple):
    """Measures whose distances from their ideal value are averaged. For association tests, this gives mean |d|."""

    name: str
    measures: tuple[Measure, ...]


def with_variant(text: str, variant: str) -> str:
    """Appends the variant in brackets, if there is one, as in `fair [epochs=2]`."""
    return f"{text} [{variant}]" if variant else text
