"""The GPU's write kernel, alone and with RoPE."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from benchmarks.gpu_launches import launches
from jax_paged_attn.backends.watch import watching_calls
from jax_paged_attn.diagnostics.chips import GPUS
from jax_paged_attn.ops.kv import watching_writes
from jax_paged_attn.ops.rope_write import can_fuse, rope_and_write
from jax_paged_attn.serving.checks.kernel_check import _first_mismatch
from pallas_kernels import compat
from tests.conftest import emulated
from tests.support.absent_chips import kernels_in, ptxas_complaints
from tests.support.gpu_compiler import compile_for_gpu

pytestmark = pytest.mark.skipif(not compat.HAS_GPU_KERNELS, reason="they need jax 0.11.2")
INTERPRETED = jpa.backends.MosaicGPU(interpret=True)
SLOTS = [17, 0, -1, 47, 18, 48, -7, 2**31 - 1]  # Of 48. Only four are in the pool.
POSITIONS = np.arange(100, 108)
on_gpu = pytest.mark.parametrize(
    "backend", ["mosaic_gpu", *emulated("sm_80", "sm_90a", "sm_120a")], indirect=True
)


def batch_with(slots):
    """To be made under `jit`, where bad slots are not refused."""
    table = jnp.zeros((1, 8), int)
    return jpa.Batch.from_arrays([0, 8], [108], table, page_size=16, max_tokens=8, slots=slots)


def noise(seed, *shape, dtype="bfloat16"):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(jnp.dtype(dtype))


def with_rows(pages, rows):
    """What a write to `SLOTS` should make of the second of two layers."""
    pages = pages.copy()
    for slot, row in zip(SLOTS, rows, strict=True):
        if 0 <= slot < 48:
            pages[1, slot // 16, slot % 16] = row
    return pages


@on_gpu
@pytest.mark.core
@pytest.mark.parametrize(
    ("dtype", "heads", "dims"),
    [("bfloat16", 8, (128, 128)), ("float8_e4m3fn", 3, (80, 96)), ("float32", 2, (192, 64))],
)
@pytest.mark.cases(slow="", exhaustive="sm_(80|120a)|float32.*sm_", every_jax="bfloat")
def test_a_write_changes_its_slots_and_no_other_bit(backend, dtype, heads, dims):
    pages = [noise(dim, 2, 3, 16, heads, dim, dtype=dtype) for dim in dims]
    rows = [noise(i, 8, heads, dim, dtype=dtype).astype("f4") for i, dim in enumerate(dims)]

    @jax.jit
    def write(pages, rows, slots):
        cache = jpa.KVCache.from_pages(*pages, "NHD")
        return jpa.write_kv(cache, *rows, batch_with(slots), 1, backend).to_pages("NHD")

    operands = pages, rows, np.int32(SLOTS)
    assert "scatter" not in str(write.trace(*operands).jaxpr)
    for got, old, new in zip(write(*operands), pages, rows, strict=True):
        assert np.asarray(got).tobytes() == with_rows(old, new).tobytes()


def rotated(x, speeds):
    """In float64, with a head's halves as the parts of complex numbers."""
    real, imaginary = np.split(x.astype(np.float64), 2, axis=-1)
    turned = (real + 1j * imaginary) * np.exp(1j * POSITIONS[:, None, None] * speeds)
    return np.concatenate([turned.real, turned.imag], axis=-1)


def fused(backend, pages, qkv, slots):
    cache, speeds = jpa.KVCache.from_pages(*pages, "NHD"), speeds_of(qkv[0].shape[-1])
    assert can_fuse(cache, qkv, backend)
    q, cache = rope_and_write(cache, qkv, speeds, batch_with(slots), 1, backend)
    return q, *cache.to_pages("NHD")


def speeds_of(dim):
    return np.geomspace(1, 0.01, dim // 2).tolist()


def fused_operands(q_heads=4, kv_heads=2, dim=128, dtype="bfloat16"):
    pages = [noise(i, 2, 3, 16, kv_heads, dim, dtype=dtype) for i in range(2)]
    heads = q_heads, kv_heads, kv_heads
    qkv = tuple(noise(2 + i, 8, n, dim, dtype=dtype) for i, n in enumerate(heads))
    return pages, qkv, np.int32(SLOTS)


@on_gpu
@pytest.mark.core
@pytest.mark.parametrize(
    "shape", [(32, 8, 128, "bfloat16"), (4, 4, 64, "float16"), (24, 8, 96, "float32")], ids=str
)
@pytest.mark.cases(slow="", exhaustive="sm_(80|120a)|float32|'float16.*sm_", every_jax="bfloat")
def test_rope_and_write_turns_q_and_k_and_stores_v_as_it_is(backend, shape):
    pages, (q, k, v), _ = operands = fused_operands(*shape)
    got_q, got_k, got_v = jax.jit(functools.partial(fused, backend))(*operands)
    speeds = np.array(speeds_of(q.shape[-1]))
    want_k = with_rows(pages[0].astype(np.float64), rotated(k, speeds))
    # One rounding, and float32's error in an angle of up to 107.
    close = {"rtol": float(jnp.finfo(q.dtype).eps) / 2, "atol": 2e-5}
    np.testing.assert_allclose(np.float64(got_q), rotated(q, speeds), **close)
    np.testing.assert_allclose(np.float64(got_k), want_k, **close)
    assert np.asarray(got_v).tobytes() == with_rows(pages[1], v).tobytes()


@pytest.mark.exhaustive
def test_rope_and_write_has_gradients_and_can_be_mapped():
    pages, qkv, slots = fused_operands(dtype="float32")
    run = jax.jit(lambda qkv, slots: fused(INTERPRETED, pages, qkv, slots))
    # A rotation keeps lengths, so this gradient is the input itself, in the rows that are kept.
    grads = jax.grad(lambda qkv: sum((x * x).sum() / 2 for x in run(qkv, slots)))(qkv)
    kept = ((slots >= 0) & (slots < 48))[:, None, None]
    for got, want in zip(grads, (qkv[0], qkv[1] * kept, qkv[2] * kept), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-6)
    mapped = jax.vmap(run, (None, 0))(qkv, np.stack([slots[::-1], slots]))
    for got, want in zip(mapped, run(qkv, slots), strict=True):
        np.testing.assert_allclose(got[1], want, atol=1e-6)


@pytest.mark.slow
def test_both_writes_run_inside_shard_map():
    pages, qkv, slots = fused_operands()

    def both(pages, qkv, slots):
        cache = jpa.KVCache.from_pages(*pages, "NHD")
        plain = jpa.write_kv(cache, *qkv[1:], batch_with(slots), 1, INTERPRETED)
        return plain.to_pages("NHD")[1], fused(INTERPRETED, pages, qkv, slots)[2]

    mesh, specs = jax.sharding.Mesh(jax.devices()[:1], ("x",)), (jax.P("x"), jax.P("x"), jax.P())
    mapped = jax.shard_map(both, mesh=mesh, in_specs=specs, out_specs=jax.P("x"))
    for got in jax.jit(mapped)(pages, qkv, slots):
        assert np.asarray(got).tobytes() == with_rows(pages[1], qkv[2]).tobytes()


@pytest.mark.exhaustive
def test_a_slot_written_twice_gets_values_from_its_rows():
    pages, (_, k, _), _ = fused_operands()
    cache = jpa.KVCache.from_pages(*pages, "NHD")
    write = jax.jit(lambda slots: jpa.write_kv(cache, k, k, batch_with(slots), 1, INTERPRETED))
    got = np.asarray(write(np.int32([5, 5, *[-1] * 6])).to_pages("NHD")[0])[1, 0, 5]
    assert ((got == k[0]) | (got == k[1])).all()


# The layer.


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnlyWrites(jpa.backends.MosaicGPU):
    """With the reference's attention, which is quicker than the interpreter."""

    def _attend(self, call, mode):
        return jpa.backends.Reference().extend(call)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnWrite(OnlyWrites):
    def write(self, call):
        return super().write(call)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TurnsBackwards(OnlyWrites):
    def _rope_writer(self, *args):
        kernel = super()._rope_writer(*args)
        return lambda pools, qkv, angles, slots: kernel(pools, qkv, (angles[0], -angles[1]), slots)


def layer_call(backend, cache_options=None, call_options=None, **options):
    """A function of no arguments, with one step of a layer."""
    sizes = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 128, "param_dtype": jnp.bfloat16}
    layer = jpa.nn.PagedAttention(8, **sizes | options, implementation=backend, rngs=nnx.Rngs(0))
    cache = layer.init_cache(num_pages=3, page_size=16, **cache_options or {})
    batch = jpa.Batch.create([5, 1], [18, 3], [[2, 0], [1]], page_size=16, max_tokens=8)
    return lambda: layer(noise(0, 8, 8), cache, batch, **call_options or {})


def fuses(step):
    with watching_calls() as seen:
        jax.eval_shape(step)
    return bool(seen.rope_writes)


@pytest.mark.slow
def test_a_layer_gives_the_same_with_rope_fused():
    step = layer_call(OnlyWrites(interpret=True), qk_norm=True, use_bias=True)
    assert fuses(step)
    want = jax.jit(layer_call("reference", qk_norm=True, use_bias=True))()
    for x, y in zip(*map(jax.tree.leaves, (jax.jit(step)(), want)), strict=True):
        np.testing.assert_allclose(np.float32(x), np.float32(y), atol=0.02, rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"rope_interleaved": True},
        {"rotary_dim": 64},
        {"rope_base": None},
        {"num_kv_heads": 1},
        {"v_head_dim": 64},
        {"cache_options": {"dtype": "float8_e4m3fn"}},
        {"call_options": {"rope_tables": np.ones((2, 32, 64), "f4")}},
        {"backend": OwnWrite(interpret=True)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_layer_does_not_fuse_what_the_kernel_would_do_differently(options):
    assert not fuses(layer_call(**{"backend": OnlyWrites(interpret=True)} | options))


@pytest.mark.slow
def test_a_watched_write_is_not_fused():
    with watching_writes(lambda kv: None):
        assert not fuses(layer_call(OnlyWrites(interpret=True)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [OnlyWrites, TurnsBackwards])
@pytest.mark.cases(exhaustive="Backwards")
def test_warm_up_checks_the_fused_kernel(kind):
    with watching_calls() as seen:
        jax.eval_shape(layer_call(kind(interpret=True)))
    seen.calls.clear()
    mismatch = _first_mismatch(seen)
    assert mismatch is None if kind is OnlyWrites else "RoPE and write of 4 bfloat16" in mismatch


@pytest.mark.parametrize(
    ("backend", "rope_dim", "reason"),
    [
        (INTERPRETED, 64, None),
        (INTERPRETED, 0, "rope_dim is 0"),
        (
            jpa.backends.MosaicGPU(),
            64,
            "the target is cpu, not a GPU; interpret=True runs anywhere",
        ),
    ],
)
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the last case needs a CPU")
def test_explain_says_when_the_write_is_a_scatter(backend, rope_dim, reason):
    sizes = {"num_pages": 1, "page_size": 16, "latent_dim": 128, "rope_dim": rope_dim}
    cache = jax.eval_shape(lambda: jpa.LatentCache.create(**sizes))
    q = jax.ShapeDtypeStruct((1, 1, 128 + rope_dim), "bfloat16")
    batch = jpa.Batch.create([1], [1], [[0]], page_size=16)
    answers = jpa.backends.explain(q, cache, batch, implementation=backend)
    assert answers.scatter_writes.get("mosaic_gpu") == reason


# The compiled program.


def writes(cache, qkv, batch, layer):
    """Both kernels where the cache allows, and otherwise the plain one."""
    if isinstance(cache, jpa.LatentCache):
        return jpa.write_latent(cache, qkv[1][:, 0], qkv[2][:, 0, :64], batch, layer)
    if can_fuse(cache, qkv, None):
        cache = rope_and_write(cache, qkv, speeds_of(128), batch, layer, None)[1]
    return jpa.write_kv(cache, *qkv[1:], batch, layer)


def once(cache, qkv, batch):
    return writes(cache, qkv, batch, 1)


def in_scan(cache, qkv, batch):
    return jax.lax.scan(lambda c, i: (writes(c, qkv, batch, i), None), cache, jnp.arange(2))[0]


def in_while(cache, qkv, batch):
    def step(carry):
        return once(carry[0], qkv, carry[1]), carry[1].advance()

    return jax.lax.while_loop(lambda carry: carry[1].kv_lens[0] < 50, step, (cache, batch))[0]


def compile_writes(chip, program, kind):
    """With pools of over 2**32 bytes, stacked."""
    sizes = {"num_pages": 40000, "page_size": 64, "num_layers": 2}
    if kind == "latent":
        create = functools.partial(jpa.LatentCache.create, latent_dim=128, rope_dim=64)
    else:
        create = functools.partial(jpa.KVCache.create, num_kv_heads=8, head_dim=128, dtype=kind)
    cache = jax.eval_shape(lambda: create(**sizes))
    qkv = tuple(jax.ShapeDtypeStruct((64, heads, 128), "bfloat16") for heads in (32, 8, 8))
    padding = {"max_tokens": 64, "max_seqs": 64, "max_pages": 4}
    batch = jpa.Batch.create([], [], [], page_size=64, mode="decode", **padding)
    compiled = compile_for_gpu(chip, jax.jit(program, donate_argnums=0), cache, qkv, batch)
    assert kernels_in(compiled) == ["write"] * (2 if kind == "bfloat16" else 1)
    assert ptxas_complaints(compiled.printed) == []
    assert compiled.alias_size_in_bytes >= cache.nbytes and compiled.temp_size_in_bytes < 2 << 20
    return compiled


@pytest.mark.slow
@pytest.mark.gpu_compiler
@pytest.mark.parametrize("program", [in_scan, in_while])
@pytest.mark.parametrize("kind", ["bfloat16", "float8_e4m3fn", "latent"])
@pytest.mark.cases(exhaustive="float8|latent|while", every_jax="")
def test_no_pool_is_copied_in_a_loop(program, kind):
    compile_writes("sm_90a", program, kind)


@pytest.mark.exhaustive
@pytest.mark.gpu_compiler
@pytest.mark.parametrize("chip", [chip for chip, card in GPUS.items() if card.major >= 8])
def test_every_architecture_writes_in_place(chip):
    compile_writes(chip, once, "bfloat16")


@pytest.mark.slow
@pytest.mark.gpu_compiler
def test_rope_and_write_reads_a_projections_output_where_it_lies():
    def step(pages, y, slots):
        return fused(
            None, pages, [x.reshape(8, -1, 128) for x in jnp.split(y, [512, 768], 1)], slots
        )

    pages, _, slots = fused_operands()
    compiled = compile_for_gpu("sm_90a", jax.jit(step), pages, noise(0, 8, 1024), slots)
    in_bfloat16 = [name for name in launches(compiled.as_text()) if "bf16[8," in name]
    assert [name.split()[0] for name in in_bfloat16] == ["paged_write"]
