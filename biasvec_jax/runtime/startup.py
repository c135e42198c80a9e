"""What a process sets up before it computes: the job that it belongs to, its devices and the compilation cache."""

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
    """Joins a multi-process job. Without a coordinator, JAX reads the cluster from Slurm or MPI.

    Process 0 listens at `JAX_COORDINATOR_BIND_ADDRESS`, or else at the `coordinator`, or else on every interface.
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
    """Refuses to go on without the first platform that `JAX_PLATFORMS` names.

    JAX itself passes over `cuda` in silence where the driver has made no device files.
    """
    platform = (jax.config.values["jax_platforms"] or "").partition(",")[0]
    if not platform:
        return
    try:
        jax.devices(platform)
    except (RuntimeError, AssertionError) as error:  # JAX asserts that some platform is left.
        raise BiasVecError(
            f"JAX_PLATFORMS asks for {platform}, and {socket.gethostname()} has no such device that works "
            f"({first_line(error) if str(error) else 'none was found'}). Check its driver, and that the `cuda` extra "
            "is installed. To run on the CPU, set JAX_PLATFORMS=cpu."
        ) from error


def shorten_plugin_errors() -> None:
    """JAX logs a traceback where a GPU plugin finds no driver or cuDNN, as that of the extra gpu-compiler need not."""

    def in_one_line(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            cause = first_line(record.exc_info[1])
            record.msg = f"Warning: JAX cannot use a GPU here ({cause}). JAX_PLATFORMS=cpu hides this message."
            record.args, record.exc_info = (), None
        return True

    logging.getLogger("jax._src.xla_bridge").filters = [in_one_line]


def use_compilation_cache() -> None:
    """Keeps compiled programs between runs, in a way that shards can share. The user's settings for JAX hold.

    A job of several processes keeps none. JAX lets only process 0 write the cache, and XLA shares out a program's
    autotuning among all processes. If process 0 finds the program in a cache that another node cannot see, it does not
    compile, and that node waits a day for its share of the autotuning.
    """
    if jax.distributed.is_initialized() and "JAX_ENABLE_COMPILATION_CACHE" not in os.environ:
        jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.write_atomically()
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        # JAX lets only process 0 write XLA's autotune cache, and every shard is a process 0.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_dir() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
