"""A process that takes its CPU for Colab's T4, and compiles each of its programs for that card.

The CPU device answers as a T4, so a notebook, the benchmark and the library all take the branches
that they would take there. Each program that jax lowers, eager operations included, is also
compiled for sm_75. One that does not compile, or does not fit, raises where it would on the card.

Nothing undoes the pretence, so it is for a child process.
"""

import collections
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import pjit
from jax._src.interpreters import mlir
from jax.extend.core import jaxpr_as_fun

from jax_paged_attn.diagnostics import chips

MEMORY = (15 << 30) * 3 // 4  # The share of the card's that jax takes.
# LLVM and ptxas still refuse what the card lacks, but do not optimize the rest.
_QUICKLY = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
compiled = collections.Counter()  # Programs, by the names of their functions.


def pretend(*, compute):
    """Without `compute`, a program with floating-point results is not run, and returns ones.

    That makes an accelerator's sizes cheap. It suits code whose calls do not depend on the values.
    """
    t4, lower = chips.device("sm_75"), pjit._resolve_and_lower

    def lower_for_both(args, jaxpr, **params):
        if not _is_for(t4):
            _compile(jaxpr, params["name"], params["donated_invars"])
            if not compute and any(map(_is_data, jaxpr.out_avals)):
                jaxpr = _ones(jaxpr)
        return lower(args, jaxpr, **params)

    pjit._resolve_and_lower = lower_for_both
    _allow_float16_matmuls()
    jax.default_backend = lambda: t4.platform
    for name in "platform", "device_kind", "compute_capability":
        setattr(jax.Device, name, getattr(t4, name))
    jax.Device.memory_stats = lambda _: {"bytes_limit": MEMORY, "bytes_in_use": 0}


def _allow_float16_matmuls():
    """`jax.nn.dot_product_attention` names an algorithm for them that is refused on a CPU."""
    rule = mlir._platform_specific_lowerings["cpu"][lax.dot_general_p].rule

    def lower(*args, precision, **params):
        is_refused = precision is lax.DotAlgorithmPreset.F16_F16_F32
        return rule(*args, precision=None if is_refused else precision, **params)

    mlir.register_lowering(lax.dot_general_p, lower, platform="cpu")


def _is_for(device):
    return jax.config.jax_default_device is device


def _is_data(aval):
    """Integers steer the host, and a weak type comes from a Python number."""
    return jnp.issubdtype(aval.dtype, jnp.floating) and not aval.weak_type


def _operands(jaxpr):
    return [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in jaxpr.in_avals]


@functools.cache
def _compile(jaxpr, name, donated):
    program = jax.jit(
        lambda *operands: jaxpr_as_fun(jaxpr)(*operands),
        donate_argnums=[i for i, is_donated in enumerate(donated) if is_donated],
        compiler_options=_QUICKLY,
    )
    memory = chips.compile_for("sm_75", program, *_operands(jaxpr)).memory_analysis()
    compiled[name] += 1
    needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    needed += memory.output_size_in_bytes - memory.alias_size_in_bytes
    if needed > MEMORY:
        raise jax.errors.JaxRuntimeError(
            f"RESOURCE_EXHAUSTED: Out of memory: {name} needs {needed} bytes of {MEMORY}"
        )


@functools.cache
def _ones(jaxpr):
    def ones(*_):
        return [jnp.ones(x.shape, x.dtype) for x in jaxpr.out_avals]

    return jax.make_jaxpr(ones)(*_operands(jaxpr))
