"""The real TPU and GPU compilers, run on a machine that has neither chip."""

import contextlib
import functools
import importlib.util
import os
import re

import jax
import numpy as np
import pytest
from jax.experimental import topologies

TPUS = {
    "v4": "v4:2x2x1",
    "v5e": "v5e:2x2",
    "v5p": "v5p:2x2x1",
    "v6e": "v6e:2x2",
    "tpu7x": "tpu7x:2x2x1",
}
# The card, its compute capability, and the KiB of shared memory that a thread block may have.
GPUS = {
    "sm_75": ("Tesla T4", 7, 5, 64),
    "sm_80": ("NVIDIA A100-SXM4-80GB", 8, 0, 163),
    "sm_86": ("NVIDIA A10", 8, 6, 99),
    "sm_89": ("NVIDIA L4", 8, 9, 99),
    "sm_90a": ("NVIDIA H100 80GB HBM3", 9, 0, 227),
    "sm_100a": ("NVIDIA B200", 10, 0, 227),
    "sm_103a": ("NVIDIA B300", 10, 3, 227),
    "sm_120a": ("NVIDIA GeForce RTX 5090", 12, 0, 99),
}


def _gpu_description(name, major, minor, smem_kib):
    """What XLA would read off the card. Only its cost model uses the rates and memory sizes."""
    facts = {
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_core_limit": 65536,
        "registers_per_block_limit": 65536,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": smem_kib << 10,
        "shared_memory_per_core": (smem_kib + 1) << 10,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "core_count": 132,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.7,
        "memory_bandwidth": 3 * 10**12,
        "l2_cache_size": 50 << 20,
        "device_memory_size": 80 << 30,
    }
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    return (
        f'platform_name: "CUDA" device_description_str: "{name}" gpu_device_info {{ '
        f"cuda_compute_capability {{ major: {major} minor: {minor} {features} }} "
        + " ".join(f"{key}: {value}" for key, value in facts.items())
        + " }"
    )


@functools.cache
def device(chip):
    """A device that can compile but not run. Without its compiler, a test skips; in CI it fails."""
    if chip == "cpu":
        return jax.devices("cpu")[0]
    if jax.default_backend() != "cpu":
        pytest.skip("compiling for absent chips needs JAX_PLATFORMS=cpu")
    package = "libtpu" if chip in TPUS else "jax_cuda13_plugin"
    if importlib.util.find_spec(package) is None:
        reason = f"compiling for {chip} needs {package}, which `make test-all` installs on Linux"
        (pytest.fail if os.environ.get("REQUIRE_COMPILERS") else pytest.skip)(reason)
    if chip in TPUS:
        return topologies.get_topology_desc(TPUS[chip], "tpu", **({"chip_config_name":"megacore"} if chip=="v4" else {})).devices[0]
    config = _gpu_description(*GPUS[chip])
    return topologies.get_topology_desc(
        platform="cuda", topology="1x1x1", target_config=config
    ).devices[0]


@contextlib.contextmanager
def targeting(chip):
    """Makes `chip` the target, and yields a function that places arrays' shapes on it."""
    mesh = jax.sharding.Mesh(np.array([device(chip)]), ("x",))
    sharding = jax.NamedSharding(mesh, jax.P())

    def place(tree):
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    with jax.default_device(device(chip)), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        yield place


def compile_for(chip, jitted, *args):
    with targeting(chip) as place:
        return jitted.lower(*place(args)).compile()


def kernels_in(compiled):
    """The names of our Pallas kernels in an executable, one for each call."""
    calls = re.findall(
        r'^.*custom_call_target="(?:tpu_custom_call|mosaic_gpu).*$', compiled.as_text(), re.M
    )
    return sorted(re.search("paged_(decode|prefill)", call)[1] for call in calls)


def ptxas_complaints(log):
    """The lines of ptxas's report that tell of spills or of lost performance."""
    return re.findall(r"^.*(?:[1-9]\d* bytes spill|warning|Performance Loss).*$", log, re.M)
