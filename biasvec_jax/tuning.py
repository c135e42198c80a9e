"""Batch and dispatch sizes for each kind of device. They affect speed, and change results only by rounding."""

import contextlib
import contextvars
import dataclasses
import platform
from collections.abc import Iterator

from biasvec_jax.settings import Execution, fields
from biasvec_jax.storage.files import Json

__all__ = ["using"]

XlaOptions = tuple[tuple[str, str | int], ...]

# On x86, Eigen multiplies the float32 matrices of a forward pass about 10% faster than YNNPACK, XLA's default. Eigen is
# no faster in training, and does not support bfloat16.
_EIGEN: XlaOptions = (("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_REDUCE"),)
FOR_LARGE_MODELS: XlaOptions = (
    # By default, the CPU backend starts every operation whose inputs are ready, however much memory that takes.
    ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"),
    # By default, the GPU backend merges matrix products that share an operand, which copies their weights.
    ("xla_gpu_dot_merger_threshold_mb", 0),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    """The performance settings for one kind of device. Token counts are per device.

    A *dispatch* is one call of a compiled program, which may run several training steps.

    Attributes:
        steps_at_once: the maximum number of training steps in one dispatch.
        tokens_at_once: a dispatch has fewer steps if it would otherwise exceed this many tokens, so that a run can be
            stopped promptly.
        groups_ahead: the number of dispatches that may be in flight while the host packs the next batches.
        part_tokens: a step with more tokens than this is split into micro-batches with gradient accumulation, as with
            `--accumulate`.
        shape_bits: a batch's number of rows is rounded up to this many significant bits. More bits waste less padding,
            but give more shapes to compile.
        padded_share: the fraction of a run's batches that are padded to one common shape.
        unpadded_from: a run with at least this many steps is long enough to repay compiling smaller shapes too, so its
            small batches are not padded to the common shape. None means never.
        scoring_tokens: the number of tokens in a scoring batch.
        spare_pairs: the number of token pairs that attention may waste, to avoid compiling a program for shorter rows.
        float32_scoring_options: the XLA options for scoring in float32.
        generated_rows, cache_bytes: the most texts that are generated together, and the most bytes of their KV cache.
        cells_at_once: the number of edited models whose permutation tests are computed together.
        splits_at_once: the number of splits of a permutation test that are unpacked from bits at a time.
    """

    steps_at_once: int
    tokens_at_once: int = 2**16
    groups_ahead: int
    part_tokens: int | None
    shape_bits: int
    padded_share: float
    unpadded_from: int | None
    scoring_tokens: int
    spare_pairs: int
    float32_scoring_options: XlaOptions = ()
    generated_rows: int
    cache_bytes: int = 2**31
    cells_at_once: int
    splits_at_once: int


TUNINGS = {
    # On a CPU, a step takes seconds, and compiling takes as long as a few steps. Every padded row and every newly
    # allocated memory page costs time. These optimisations gain too little to be worth keeping: fused QKV, shorter
    # rows, several steps per dispatch, 512-bit vectors, packing rows by exact subset sums, and computing the last
    # layer's queries only at the slots. Layers under `scan` are slower than unrolled layers.
    "cpu": Tuning(
        steps_at_once=1,
        groups_ahead=1,
        part_tokens=2048,
        shape_bits=5,
        padded_share=0.8,
        unpadded_from=200,
        scoring_tokens=2048,
        spare_pairs=2**20,
        float32_scoring_options=_EIGEN if platform.machine() == "x86_64" else (),
        generated_rows=64,
        cells_at_once=8,
        splits_at_once=1000,
    ),
    # On an accelerator, a step takes milliseconds, and compiling takes as long as thousands of steps. Only large
    # dispatches keep the device busy.
    "accelerator": Tuning(
        steps_at_once=32,
        groups_ahead=2,
        part_tokens=None,
        shape_bits=2,
        padded_share=1.0,
        unpadded_from=None,
        scoring_tokens=8192,
        spare_pairs=2**26,
        generated_rows=256,
        cells_at_once=16,
        splits_at_once=25_000,
    ),
}

_execution: contextvars.ContextVar[Execution] = contextvars.ContextVar("execution")


@contextlib.contextmanager
def using(execution: Execution) -> Iterator[None]:
    """Applies execution settings, such as sharding and determinism, within a `with` block.

    Args:
        execution: the settings for any training that runs in the block, and for any scorer that is created in it.

    Example:
        with tuning.using(settings.Execution(deterministic=True)):
            tuned = training.train(model, corpus)
    """
    token = _execution.set(execution)
    try:
        yield
    finally:
        _execution.reset(token)


def execution_as_given() -> Execution:
    """Returns the current execution settings. Unlike `execution`, this does not initialise JAX."""
    return _execution.get(Execution())


def execution() -> Execution:
    """Returns the current execution settings. If `tuned_for` is unset, it is filled in from JAX's default backend."""
    import jax  # Imported here because the command line also calls `using` for commands that do not need JAX.

    given = execution_as_given()
    if given.tuned_for:
        return given
    return dataclasses.replace(given, tuned_for="cpu" if jax.default_backend() == "cpu" else "accelerator")


def current() -> Tuning:
    return TUNINGS[str(execution().tuned_for)]


def record() -> Json:
    """Returns a description of the devices and execution settings, to be stored with the results."""
    import jax

    settings = fields.changed_or_among(execution(), ("tuned_for", "deterministic"))
    return {"device": jax.local_devices()[0].device_kind, "devices": jax.device_count(), **settings}
