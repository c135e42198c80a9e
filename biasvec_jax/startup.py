"""What a process sets up before it computes: the job that it belongs to, and the compilation cache."""

import os
from collections.abc import Sequence

import jax

from biasvec_jax import files
from biasvec_jax.errors import BiasVecError, first_line


def join_cluster(
    coordinator: str | None, num_processes: int | None, process_id: int | None, local_device_ids: Sequence[int] = ()
) -> None:
    """Joins a multi-process job. Without a coordinator, JAX reads the cluster from Slurm or MPI."""
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            local_device_ids=list(local_device_ids) or None,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator,
        )
    except ValueError as error:
        raise BiasVecError(
            f"Cannot join the job ({first_line(error)}). Outside Slurm and MPI, give --coordinator, "
            "--num_processes and --process_id."
        ) from error


def use_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless the user has set up JAX's cache."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_dir() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
