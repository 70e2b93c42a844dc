"""The real TPU and GPU compilers, run on a machine that has neither chip."""

import contextlib
import functools
import importlib.util
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

# For the process that compiles, before it imports jax. Without a TPU and without these, libtpu
# looks for a cloud metadata server.
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


class Card(NamedTuple):
    name: str
    major: int
    minor: int
    smem_kib: int  # The shared memory that a thread block may have.


TPUS = {
    "v4": "v4:2x2x1",
    "v5e": "v5e:2x2",
    "v5p": "v5p:2x2x1",
    "v6e": "v6e:2x2",
    "tpu7x": "tpu7x:2x2x1",
}
GPUS = {
    "sm_75": Card("Tesla T4", 7, 5, 64),
    "sm_80": Card("NVIDIA A100-SXM4-80GB", 8, 0, 163),
    "sm_86": Card("NVIDIA A10", 8, 6, 99),
    "sm_89": Card("NVIDIA L4", 8, 9, 99),
    "sm_90a": Card("NVIDIA H100 80GB HBM3", 9, 0, 227),
    "sm_100a": Card("NVIDIA B200", 10, 0, 227),
    "sm_103a": Card("NVIDIA B300", 10, 3, 227),
    "sm_120a": Card("NVIDIA GeForce RTX 5090", 12, 0, 99),
}
CHIPS = (*TPUS, *GPUS, "cpu")


def missing_compiler(chip: str) -> str | None:
    """What to install in order to compile for `chip`, if anything."""
    if chip in TPUS and importlib.util.find_spec("libtpu") is None:
        return f"compiling for {chip} needs libtpu: install the `tpu` extra, on x86-64 Linux"
    if chip in GPUS and importlib.util.find_spec("jax_cuda13_plugin") is None:
        return f"compiling for {chip} needs jax's CUDA plugin: install the `cuda` extra, on Linux"
    return None


@functools.cache
def device(chip: str) -> Any:
    """A device that can compile but not run. A process can compile for one GPU architecture."""
    from jax.experimental import topologies

    if chip == "cpu":
        return jax.devices("cpu")[0]
    if chip in GPUS:
        card = _describe(GPUS[chip])
        return topologies.get_topology_desc(
            "", "cuda", topology="1x1x1", target_config=card
        ).devices[0]
    both_cores = {"chip_config_name": "megacore"} if chip == "v4" else {}  # As Cloud TPU has it.
    return topologies.get_topology_desc(TPUS[chip], "tpu", **both_cores).devices[0]


@functools.cache
def eight_devices(chip: str) -> list[Any]:
    """A slice of v5e or v6e, or a host's GPUs, that can compile but not run."""
    from jax.experimental import topologies

    if chip in GPUS:
        card = _describe(GPUS[chip])
        return topologies.get_topology_desc(
            "", "cuda", topology="1x1x8", target_config=card
        ).devices
    return topologies.get_topology_desc(f"{chip}:2x4", "tpu").devices


@contextlib.contextmanager
def targeting(chip: str) -> Iterator[Callable[[Any], Any]]:
    """Makes `chip` the target, and yields a function that places arrays' shapes on it."""
    mesh = jax.sharding.Mesh(np.array([device(chip)]), ("x",))
    sharding = jax.NamedSharding(mesh, jax.P())

    def place(tree: Any) -> Any:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    with jax.default_device(device(chip)), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        yield place


def compile_for(chip: str, jitted: Any, *args: Any) -> Any:
    with targeting(chip) as place:
        return jitted.lower(*place(args)).compile()


def kernel_calls(compiled: Any) -> list[tuple[str, str]]:
    """Each call of one of our kernels in an executable, with its line of HLO."""
    pattern = r'^.*custom_call_target="(?:tpu_custom_call|mosaic_gpu).*$'
    lines = re.findall(pattern, compiled.as_text(), re.M)
    names = (re.search(r'op_name="[^"]*paged_(decode|prefill|merge|write)', line) for line in lines)
    return [(name[1], line) for name, line in zip(names, lines, strict=True) if name]


def _describe(card: Card) -> str:
    """The device description that XLA would query from the GPU, as a text proto.

    Only XLA's cost model uses the rates and memory sizes. Without CUDA's versions, XLA would leave
    most of a program out of its CUDA graphs.
    """
    facts = {
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_core_limit": 65536,
        "registers_per_block_limit": 65536,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": card.smem_kib << 10,
        "shared_memory_per_core": (card.smem_kib + 1) << 10,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "core_count": 132,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.7,
        "memory_bandwidth": 3 * 10**12,
        "l2_cache_size": 50 << 20,
        "device_memory_size": 80 << 30,
        "driver_version": '"13.0.0"',
        "runtime_version": '"13.0.0"',
    }
    features = "feature_extension: ACCELERATED_FEATURES" if card.major >= 9 else ""
    return (
        f'platform_name: "CUDA" device_description_str: "{card.name}" gpu_device_info {{ '
        f"cuda_compute_capability {{ major: {card.major} minor: {card.minor} {features} }} "
        + " ".join(f"{key}: {value}" for key, value in facts.items())
        + " }"
    )
