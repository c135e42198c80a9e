"""The sizes in which work is handed to a device. They decide its speed, and change results by rounding at most."""

import contextlib
import contextvars
import dataclasses
import platform
from collections.abc import Iterator

from biasvec_jax.settings import Execution, fields
from biasvec_jax.storage.files import Json

__all__ = ["using"]

XlaOptions = tuple[tuple[str, str | int], ...]

# On x86, Eigen multiplies a forward pass's float32 matrices a tenth faster than YNNPACK, XLA's default. It is no faster
# in training, and has no bfloat16.
_EIGEN: XlaOptions = (("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_REDUCE"),)
FOR_LARGE_MODELS: XlaOptions = (
    # By default, the CPU backend starts all work whose inputs are ready, whatever memory that takes.
    ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"),
    # The GPU backend joins products that have a factor in common, for which it copies their weights side by side.
    ("xla_gpu_dot_merger_threshold_mb", 0),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    """One kind of device's choices. Tokens are counted for each device.

    Attributes:
        steps_at_once: the most training steps in one dispatch.
        tokens_at_once: fewer steps are taken where they would hold more tokens than this, so that a run stops promptly.
        groups_ahead: the dispatches that may be under way while the host packs the next.
        part_tokens: a step with more tokens is computed in parts, as under `--accumulate`.
        shape_bits: the significant bits of a batch's number of rows. More waste less padding, and compile more shapes.
        padded_share: this share of a run's batches is padded to one shape.
        unpadded_from: the steps from which a run repays compiling its smaller shapes too.
        scoring_tokens: the size of a batch in scoring.
        spare_pairs: the pairs of tokens that attention may compute in vain, to spare the program for shorter rows.
        float32_scoring_options: XLA's options for scoring in float32.
        cells_at_once: the edits whose permutation tests are run together.
        splits_at_once: the splits of a permutation test that are unpacked together.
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
    cells_at_once: int
    splits_at_once: int


TUNINGS = {
    # A step takes seconds, and compiling takes a few steps. Every padded row and every new page of memory is paid for.
    # These gain too little to keep: fused QKV, shorter rows, several steps in a dispatch, 512-bit vectors, filling rows
    # by exact subset sums, and queries only at the last layer's slots. Scanned layers are slower than unrolled ones.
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
        cells_at_once=8,
        splits_at_once=1000,
    ),
    # A step takes milliseconds, and compiling takes thousands of steps. Only large dispatches keep the device busy.
    "accelerator": Tuning(
        steps_at_once=32,
        groups_ahead=2,
        part_tokens=None,
        shape_bits=2,
        padded_share=1.0,
        unpadded_from=None,
        scoring_tokens=8192,
        spare_pairs=2**26,
        cells_at_once=16,
        splits_at_once=25_000,
    ),
}

_execution: contextvars.ContextVar[Execution] = contextvars.ContextVar("execution")


@contextlib.contextmanager
def using(execution: Execution) -> Iterator[None]:
    """Puts settings of the devices in force within a `with` block.

    Args:
        execution: applies to the training that is done, and to the scorers that are made, in the block.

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
    """The settings in force. Unlike `execution`, this does not start JAX."""
    return _execution.get(Execution())


def execution() -> Execution:
    """The settings in force, with the device's own tuning where none is named."""
    import jax  # The command line enters `using` for commands that need no JAX too.

    given = execution_as_given()
    if given.tuned_for:
        return given
    return dataclasses.replace(given, tuned_for="cpu" if jax.default_backend() == "cpu" else "accelerator")


def current() -> Tuning:
    return TUNINGS[str(execution().tuned_for)]


def record() -> Json:
    """How results are being computed, to be stored beside them."""
    import jax

    settings = fields.changed_or_among(execution(), ("tuned_for", "deterministic"))
    return {"device": jax.local_devices()[0].device_kind, "devices": jax.device_count(), **settings}
