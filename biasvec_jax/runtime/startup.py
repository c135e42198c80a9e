"""Process start-up: joining a multi-process job, checking the devices, and setting up the compilation cache."""

import logging
import os
import socket
from collections.abc import Sequence

import jax

from biasvec_jax.errors import BiasVecError, first_line
from biasvec_jax.runtime import compilation_cache
from biasvec_jax.storage import files


def join_cluster(
    coordinator: str | None, num_processes: int | None, process_id: int | None, local_device_ids: Sequence[int] = ()
) -> None:
    """Joins a multi-process job. Without a coordinator, JAX detects the cluster from Slurm or MPI.

    Process 0 listens at `JAX_COORDINATOR_BIND_ADDRESS` if that is set, and otherwise at `coordinator`. With neither, it
    listens on every network interface.
    """
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            local_device_ids=list(local_device_ids) or None,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or coordinator,
        )
    except ValueError as error:
        raise BiasVecError(
            f"Cannot join the job ({first_line(error)}). Outside Slurm and MPI, give --coordinator, "
            "--num_processes and --process_id."
        ) from error


def require_platform() -> None:
    """Raises an error if the first platform in `JAX_PLATFORMS` is not available.

    JAX itself silently skips `cuda` if the driver has created no device files.
    """
    platform = (jax.config.values["jax_platforms"] or "").partition(",")[0]
    if not platform:
        return
    try:
        jax.devices(platform)
    except (RuntimeError, AssertionError) as error:  # JAX fails an assertion if no platform is left.
        raise BiasVecError(
            f"JAX_PLATFORMS asks for {platform}, but {socket.gethostname()} has no working device of that kind "
            f"({first_line(error) if str(error) else 'none was found'}). Check the driver, and that the `cuda` extra "
            "is installed. To run on the CPU, set JAX_PLATFORMS=cpu."
        ) from error


def shorten_plugin_errors() -> None:
    """Shortens to one line the traceback that JAX logs when a GPU plugin finds no driver or cuDNN.

    That situation is normal for the plugin of the `gpu-compiler` extra, which needs neither.
    """

    def in_one_line(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            cause = first_line(record.exc_info[1])
            record.msg = f"Warning: JAX cannot use a GPU here ({cause}). JAX_PLATFORMS=cpu hides this message."
            record.args, record.exc_info = (), None
        return True

    logging.getLogger("jax._src.xla_bridge").filters = [in_one_line]


def use_compilation_cache() -> None:
    """Enables a compilation cache that the shards of a grid can share. The user's own JAX settings take priority.

    The cache is disabled in a multi-process job. JAX lets only process 0 write the cache, and XLA divides a program's
    autotuning among all processes. If process 0 finds the program in a cache that another node cannot see, it skips the
    compilation, and the other node waits a day for process 0's autotuning results.
    """
    if jax.distributed.is_initialized() and "JAX_ENABLE_COMPILATION_CACHE" not in os.environ:
        jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.write_atomically()
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        # XLA's autotune cache is not safe for several writers. JAX lets only process 0 write it, but every shard of a
        # grid is process 0 of its own job.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_dir() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
