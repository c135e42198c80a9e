"""The hyperparameters of one training run."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from biasvec_jax.settings import fields
from biasvec_jax.settings.checks import require_at_least, require_types
from biasvec_jax.settings.choices import Precision

# These fields are in every run's hash. Any other is there only if it differs from its default.
ALWAYS_RECORDED = """
    epochs max_steps batch_size learning_rate warmup_steps weight_decay max_length precision accumulate
""".split()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """AdamW on a linear schedule, as the Hugging Face Trainer runs it. The defaults are the paper's."""

    epochs: Annotated[int, "Passes over the texts."] = 30
    max_steps: Annotated[int | None, "Train for this many steps, in place of a number of epochs."] = None
    batch_size: Annotated[int, "Sentences in a step, over all devices together."] = 128
    learning_rate: Annotated[float, "The rate at the end of the warm-up."] = 1e-4
    warmup_steps: Annotated[int, "Steps over which the rate rises from 0."] = 10_000
    weight_decay: Annotated[float, "Decay of kernels and embeddings."] = 0.01
    max_length: Annotated[int, "Longer texts are cut to this many tokens, and counted."] = 512
    precision: Annotated[Precision, "Of training's matrix products. Weights stay float32."] = "float32"
    accumulate: Annotated[int, "Compute each step in this many parts, to save memory. Same result."] = 1
    lora_rank: Annotated[int | None, "Train only a change of this rank to each kernel of the layers."] = None

    def __post_init__(self) -> None:
        require_types(self)
        require_at_least(
            1, epochs=self.epochs, max_steps=self.max_steps, batch_size=self.batch_size, accumulate=self.accumulate
        )
        require_at_least(
            0, learning_rate=self.learning_rate, warmup_steps=self.warmup_steps, weight_decay=self.weight_decay
        )
        require_at_least(1, lora_rank=self.lora_rank)
        require_at_least(4, max_length=self.max_length)

    def steps(self, num_sentences: int) -> int:
        """Returns the number of updates on a corpus of `num_sentences`. Each epoch keeps its last, partial batch."""
        return self.max_steps or self.epochs * math.ceil(num_sentences / self.batch_size)

    def rate(self, step: int, steps: int) -> float:
        """Returns the learning rate of update `step`, counted from 0, in a run of `steps`.

        With W steps of warm-up, that is learning_rate × step / W, and from there on it falls linearly to 0.
        """
        if step < self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        return self.learning_rate * (steps - step) / (steps - self.warmup_steps)

    def peak_rate(self, steps: int) -> float:
        """Returns the highest rate in a run of `steps`, which is below `learning_rate` if the warm-up outlasts it."""
        return self.rate(min(self.warmup_steps, steps - 1), steps)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy with other `values` for some fields. A number of epochs replaces a number of steps."""
        return dataclasses.replace(self, **{"max_steps": None} | dict(values) if "epochs" in values else values)

    def decisive(self) -> dict[str, object]:
        """Returns the settings that decide the trained weights, by name. Those that play no part are None."""
        idle = ("accumulate", "epochs") if self.max_steps else ("accumulate",)
        counted = fields.changed_or_among(self, ALWAYS_RECORDED)
        return {name: None if name in idle else value for name, value in counted.items()}


GLUE_RECIPE = Recipe(epochs=3, batch_size=32, learning_rate=4e-5, warmup_steps=500, max_length=128)
