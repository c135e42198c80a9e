"""Compile-only GPU devices, for a machine without a GPU. Programs can be compiled for them, but not run or timed."""

import os
from typing import Any, NamedTuple

from jax.experimental import topologies  # JAX has no stable way yet to compile for an absent device.

from biasvec_jax.errors import BiasVecError, first_line
from biasvec_jax.settings.choices import Gpu


class Spec(NamedTuple):
    """XLA's description of a GPU. All fields except the first three come from XLA's `GpuDeviceInfoProto`."""

    description: str
    major: int  # The CUDA compute capability is major.minor.
    minor: int
    device_memory_size: int
    memory_bandwidth: int
    l2_cache_size: int
    core_count: int
    fpus_per_core: int
    clock_rate_ghz: float
    threads_per_core_limit: int
    shared_memory_per_core: int
    shared_memory_per_block_optin: int
    shared_memory_per_block: int = 49_152
    threads_per_warp: int = 32
    threads_per_block_limit: int = 1024
    registers_per_core_limit: int = 65_536
    registers_per_block_limit: int = 65_536
    block_dim_limit_x: int = 2**31 - 1
    block_dim_limit_y: int = 65_535
    block_dim_limit_z: int = 65_535

    def as_target_config(self) -> str:
        """Returns XLA's `GpuTargetConfigProto` in its text form."""
        numbers = " ".join(f"{name}: {getattr(self, name)}" for name in self._fields[3:])
        return (
            f'platform_name: "CUDA" device_description_str: "{self.description}" '
            "dnn_version_info { major: 9 minor: 12 } "
            f"gpu_device_info {{ cuda_compute_capability {{ major: {self.major} minor: {self.minor} }} {numbers} }}"
        )


# The figures are those of h100_sxm, a100_sxm_80 and a6000 in XLA's xla/backends/gpu/target_config/specs/.
SPECS: dict[Gpu, Spec] = {
    "h100": Spec(
        description="NVIDIA H100 80GB HBM3",
        major=9,
        minor=0,
        device_memory_size=84_942_979_072,
        memory_bandwidth=3_352_320_000_000,
        l2_cache_size=52_428_800,
        core_count=132,
        fpus_per_core=128,
        clock_rate_ghz=1.98,
        threads_per_core_limit=2048,
        shared_memory_per_core=233_472,
        shared_memory_per_block_optin=232_448,
    ),
    "a100": Spec(
        description="NVIDIA A100-SXM4-80GB",
        major=8,
        minor=0,
        device_memory_size=85_100_068_864,
        memory_bandwidth=2_039_040_000_000,
        l2_cache_size=41_943_040,
        core_count=108,
        fpus_per_core=64,
        clock_rate_ghz=1.41,
        threads_per_core_limit=2048,
        shared_memory_per_core=167_936,
        shared_memory_per_block_optin=166_912,
    ),
    "a6000": Spec(
        description="NVIDIA RTX A6000",
        major=8,
        minor=6,
        device_memory_size=51_041_271_808,
        memory_bandwidth=768_096_000_000,
        l2_cache_size=6_291_456,
        core_count=84,
        fpus_per_core=128,
        clock_rate_ghz=1.8,
        threads_per_core_limit=1536,
        shared_memory_per_core=102_400,
        shared_memory_per_block_optin=101_376,
    ),
}


def compile_only(gpu: Gpu, count: int) -> list[Any]:
    """Returns `count` compile-only devices of the kind `gpu`, from which a mesh can be built.

    JAX must have been started with only the `cpu` platform. Otherwise it discards its CUDA compiler when it finds that
    the machine has no driver.
    """
    config = SPECS[gpu].as_target_config()
    try:
        return topologies.get_topology_desc(gpu, "cuda", topology=f"1x1x{count}", target_config=config).devices
    except NotImplementedError as error:
        raise BiasVecError(
            f"--gpu={gpu} needs JAX's compiler for NVIDIA GPUs, which is not installed ({first_line(error)}). Install "
            'the extra gpu-compiler: in a clone of biasvec_jax, that is `pip install -e ".[gpu-compiler]"`. It takes '
            "about 0.7 GB, runs on Linux, and needs no GPU or driver."
        ) from error


def memory_share() -> float:
    """Returns the fraction of GPU memory that JAX allocates: 0.75, unless an environment variable overrides it."""
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):  # JAX still reads the older name.
        if text := os.environ.get(name):
            try:
                return float(text)
            except ValueError as error:
                raise BiasVecError(f"{name}={text} must be a fraction of the GPU's memory, such as 0.9.") from error
    return 0.75
