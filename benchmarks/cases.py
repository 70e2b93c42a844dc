"""The measurements. Each runs in the worker process and returns plain data.

A peer is another library's attention. A contender is a peer or one of our backends.
"""

import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_paged_attn as jpa
from benchmarks import tuning, writes
from benchmarks.data import Data, attend, reference
from benchmarks.device import is_before_ampere, matmul_dtype
from benchmarks.timing import Runnable, Unsupported, measure, timed_and_checked
from benchmarks.workloads import Workload
from jax_paged_attn.backends.selection import BY_NAME

_ATTENTION_TOLERANCE = 0.015  # Rounding to bfloat16 alone gives about 0.003.
_STEP_TOLERANCE = 0.1  # Rounding error accumulates over the layers.
_ROW_MULTIPLE = 16  # As an engine would pad.


class Peer(NamedTuple):
    module: str
    function: str
    platforms: tuple[str, ...]
    paged: bool  # Else the page size makes no difference to it.
    latent: bool = False  # Whether it takes a latent, as one wide KV head.
    needs_ampere_for: str | None = None  # What it needs that older GPUs lack, for the message.
    blocks: Callable[[Workload], list[tuning.Blocks]] | None = None  # Block sizes to sweep.


PEERS = {
    "jax dot_product_attention": Peer("jax_peers", "dense", ("cpu", "gpu", "tpu"), False, True),
    "cuDNN paged": Peer(
        "jax_peers", "cudnn_paged", ("gpu",), True, needs_ampere_for="cuDNN's attention"
    ),
    "Pallas Triton paged": Peer(
        "jax_peers", "pallas_triton", ("gpu",), True, needs_ampere_for="Triton"
    ),
    "jax ragged_paged_attention": Peer(
        "jax_peers", "ragged_paged", ("tpu",), True, blocks=tuning.ragged_paged_blocks
    ),
    "torch SDPA": Peer("torch_peers", "sdpa", ("cpu", "gpu"), False, True),
    "torch flex_attention": Peer(
        "torch_peers", "flex", ("cpu", "gpu"), False, needs_ampere_for="Triton"
    ),
}


def describe_device() -> dict[str, Any]:
    device, dtype = jax.devices()[0], matmul_dtype()
    cache = jpa.KVCache.create(num_pages=1, page_size=64, num_kv_heads=8, head_dim=128, dtype=dtype)
    batch = jpa.Batch.create([2], [2], [[0]], page_size=64)
    answers = jpa.backends.explain(jnp.zeros((2, 32, 128), dtype), cache, batch)
    has_torch = importlib.util.find_spec("torch") is not None
    return {
        "status": "ok",
        "kind": device.device_kind,
        "jax": jax.__version__,
        "dtype": dtype.name,
        "backend": next(name for name, reason in answers.items() if reason is None),
        "fallback": answers.get(f"mosaic_{device.platform}"),
        "peers": [
            name
            for name, peer in PEERS.items()
            if device.platform in peer.platforms and (has_torch or peer.module != "torch_peers")
        ],
    }


def ceilings(toy: bool) -> dict[str, Any]:
    """The device's peak rates: of a large copy, counting reads and writes, and a large matmul."""
    side, values = (128, 2**16) if toy else (8192, 2**29)
    x = jax.random.normal(jax.random.key(0), (values // 1024, 1024), matmul_dtype())
    a = jax.random.normal(jax.random.key(1), (side, side), matmul_dtype())
    negate, multiply = jax.jit(jnp.negative), jax.jit(jnp.matmul)
    copy, _ = measure(Runnable(lambda: negate(x), np.asarray))
    matmul, _ = measure(Runnable(lambda: multiply(a, a), np.asarray))
    return {
        "status": "ok",
        "bytes_per_second": 2 * x.nbytes / copy["seconds"],
        "flops_per_second": 2 * side**3 / matmul["seconds"],
    }


def attention(workload: Workload, contender: str, knobs: dict[str, int]) -> dict[str, Any]:
    """Times and checks one workload on one contender, with `knobs` as its block sizes."""
    try:
        if peer := PEERS.get(contender):
            return _time_peer(peer, workload, knobs)
        backend = dataclasses.replace(BY_NAME[contender], **knobs)  # type: ignore[type-var]
        want = reference(workload)
        runnable, extra = _ours(Data.random(workload), backend)
        return timed_and_checked(runnable, want, _ATTENTION_TOLERANCE) | extra
    except Unsupported as reason:
        return {"status": "unsupported", "note": str(reason)}


def _time_peer(peer: Peer, workload: Workload, knobs: dict[str, int]) -> dict[str, Any]:
    if peer.needs_ampere_for and is_before_ampere():
        raise Unsupported(f"{peer.needs_ampere_for} supports only Ampere GPUs and later")
    prepare = getattr(importlib.import_module(f"benchmarks.{peer.module}"), peer.function)
    want, data = reference(workload), Data.random(workload)
    try:
        return timed_and_checked(prepare(data, **knobs), want, _ATTENTION_TOLERANCE)
    except (RuntimeError, ValueError) as error:
        # Without a fused kernel a peer holds every score: 32 GiB for a prompt of 16384.
        if "out of memory" in str(error).lower():  # Both XLA and torch say so.
            raise Unsupported("it needs more memory than the device has free") from None
        raise


def _ours(data: Data, backend: jpa.backends.Backend) -> tuple[Runnable, dict[str, int]]:
    """Tile planning is timed with every call, though a model does it once for all its layers."""
    w = data.workload
    q_lens, kv_lens = zip(*w.lengths, strict=True)
    decode = max(q_lens) == 1
    q = jnp.pad(data.q, ((0, 0 if decode else -w.tokens % _ROW_MULTIPLE), (0, 0), (0, 0)))
    batch = jpa.Batch.create(
        q_lens,
        kv_lens,
        data.table,
        page_size=w.page_size,
        max_tokens=len(q),
        mode="decode" if decode else "extend" if min(q_lens) > 1 else "mixed",
    )
    operands = q, data.cache(), batch
    try:
        traced = jax.jit(functools.partial(attend, implementation=backend)).trace(*operands)
    except NotImplementedError as refusal:
        raise Unsupported(refusal) from None
    compiled: Any = traced.lower().compile()
    return (
        Runnable(lambda: compiled(*operands), lambda out: np.asarray(out, np.float32)[: w.tokens]),
        {"temporary_bytes": compiled.memory_analysis().temp_size_in_bytes},
    )


def decode_step(backend: str, toy: bool) -> dict[str, Any]:
    """Times and checks a decode step of Llama-3-8B with random weights, at 64 sequences of 1024.

    On a device with under 40 GB, the model has a quarter of its layers.
    """
    memory = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    shrink, seqs, context = (32, 2, 64) if toy else (1, 64, 1024)
    config = jpa.models.DecoderConfig(
        vocab_size=128256 // shrink,
        hidden_size=4096 // shrink,
        intermediate_size=14336 // shrink,
        num_layers=1 if toy else 32 if memory > 40e9 else 8,
        num_heads=32,
        num_kv_heads=8,
        head_dim=128,
    )

    def model(implementation: str) -> jpa.models.Decoder:
        return jpa.models.Decoder(
            config, dtype=matmul_dtype(), implementation=implementation, rngs=nnx.Rngs(0)
        )

    state = nnx.state(model(backend))
    data = writes.before_the_step(Data.random(Workload("step", ((1, context),) * seqs)))
    batch = jpa.Batch.create([1] * seqs, [context] * seqs, data.table, page_size=64, mode="decode")
    token_ids = jnp.arange(seqs)

    def stepper(implementation: str) -> tuple[Runnable, list[jpa.KVCache]]:
        """A step with caches of its own, so that it cannot read what another backend wrote."""
        step = jpa.make_step(nnx.eval_shape(lambda: model(implementation)))
        caches = [data.cache() for _ in range(config.num_layers)]

        def run() -> jax.Array:
            logits, caches[:] = step(state, token_ids, list(caches), batch)  # The same slots again.
            return logits

        return Runnable(run, np.asarray), caches

    def expected() -> tuple[np.ndarray, list[np.ndarray]]:
        """The reference's logits and writes, on the host so the device holds one set of caches."""
        runnable, caches = stepper("reference")
        return np.asarray(runnable.run()), [writes.written_rows(cache, data) for cache in caches]

    label = {"label": f"decode step, {config.num_layers} layers, {seqs} x {context}"}
    want_logits, want_rows = expected()
    runnable, caches = stepper(backend)
    # The first step is checked too: each later one finds its slots already filled.
    first_logits = np.asarray(runnable.run())
    if fault := writes.wrong_write(caches, data, want_rows, _STEP_TOLERANCE):
        return {"status": "wrong", "note": fault} | label
    if np.isnan(first_logits).any():
        return {"status": "wrong", "note": "the first step's logits hold NaN"} | label
    return timed_and_checked(runnable, want_logits, _STEP_TOLERANCE) | label
