"""Pallas's lowering to Mosaic, which needs no libtpu. It stops short of layouts and VMEM."""

import re

import jax
import pytest

from tests.diagnostics.test_compile import MODELS, model_step, padded_batch
from tests.support.latents import latent_step

KINDS = {"v5e": "TPU v5 lite", "v6e": "TPU v6 lite", "tpu7x": "TPU7x"}
KERNELS = {"decode", "prefill", "write"}
on_each_chip = pytest.mark.parametrize(
    "chip", [pytest.param(c, marks=[] if c == "v5e" else pytest.mark.slow) for c in KINDS]
)


def kernels_lowered(chip, jitted, *args):
    device = jax.sharding.AbstractDevice(device_kind=KINDS[chip], num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        text = jitted.trace(*args).lower(lowering_platforms=("tpu",)).as_text()
    return set(re.findall(r'@tpu_custom_call.*kernel_name = "paged_(decode|prefill|write)', text))


@on_each_chip
@pytest.mark.every_jax
def test_the_step_lowers(chip):
    step = model_step(MODELS["llama3_8b"], padded_batch(512, 128, 8192))
    assert kernels_lowered(chip, *step) == KERNELS


@on_each_chip
@pytest.mark.parametrize(
    "dtype", ["bfloat16", pytest.param("float8_e4m3fn", marks=pytest.mark.slow)]
)
@pytest.mark.cases(exhaustive="float8.*-v|16-tpu7x", every_jax="v5e")
def test_latent_attention_lowers(chip, dtype):
    step = latent_step(padded_batch(512, 128, 8192), 128, 512, 64, dtype)
    assert kernels_lowered(chip, *step) == KERNELS
