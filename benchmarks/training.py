"""Times causal attention's forward and backward passes together, beside this device's peers.

Every contender's output and gradients are checked against those of `xla` in float32.
"""

import argparse
import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_paged_attn as jpa
from benchmarks.device import is_before_ampere, matmul_dtype
from benchmarks.run import common_options, find_device
from benchmarks.timing import Runnable, Unsupported, timed_and_checked
from benchmarks.worker import Worker
from benchmarks.workloads import Workload

_TOLERANCE = 0.02  # For a token's output and gradients together.
_SPLASH_BLOCK = 512
_MATMULS = 7  # Two forward and five backward, as FlashAttention counts them. Our kernels run nine.


def workloads(toy: bool, shrink: int) -> list[Workload]:
    """Both have the same number of tokens."""
    length, sizes = (64, {"q_heads": 4, "kv_heads": 2, "head_dim": 64}) if toy else (4096, {})
    length //= shrink
    skewed = np.geomspace(length / 64, length, 15).round().astype(int).clip(1)
    skewed = np.random.default_rng(0).permutation([*skewed, 4 * length - skewed.sum()])
    named = {f"4 x {length}": [length] * 4, f"packed, 16 of up to {length}": skewed.tolist()}
    return [Workload(name, tuple((n, n) for n in x), **sizes) for name, x in named.items()]  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Packed:
    lengths: np.ndarray
    arrays: list[jax.Array]  # Q, K, V and dO, as [tokens, heads, dim].

    @classmethod
    def random(cls, w: Workload) -> "Packed":
        shapes = [(w.tokens, n, w.head_dim) for n in (w.q_heads, w.kv_heads, w.kv_heads, w.q_heads)]
        keys = jax.random.split(jax.random.key(0), len(shapes))
        arrays = [jax.random.normal(*x, matmul_dtype()) for x in zip(keys, shapes, strict=True)]
        return cls(np.array([n for n, _ in w.lengths], np.int32), arrays)

    @property
    def is_token(self) -> np.ndarray:
        """In a batch that is padded on the right."""
        return np.arange(self.lengths.max()) < self.lengths[:, None]

    def padded(self) -> list[jax.Array]:
        """As `[seqs, longest, heads, dim]`, with zeros in the padding."""
        shape, places = self.is_token.shape, np.nonzero(self.is_token)
        return [jnp.zeros(shape + x.shape[1:], x.dtype).at[places].set(x) for x in self.arrays]

    def rows_of_padded(self, results: Sequence[Any]) -> np.ndarray:
        return as_rows([np.asarray(x)[self.is_token] for x in results])


def as_rows(results: Sequence[Any]) -> np.ndarray:
    """A row for each token, with its output and its three gradients side by side."""
    return np.concatenate([np.asarray(x, np.float32).reshape(len(x), -1) for x in results], axis=1)


def _both_passes(attend: Callable[..., jax.Array], *operands: Any) -> Callable[[], Any]:
    """`operands` are Q, K, V and dO, and then any further arguments of `attend`."""

    @jax.jit
    def step(q: Any, k: Any, v: Any, d_out: Any, *others: Any) -> Any:
        out, pull_back = jax.vjp(lambda *x: attend(*x, *others), q, k, v)
        return out, *pull_back(d_out)

    return functools.partial(step, *jax.device_put(operands))


def ours(implementation: str, data: Packed) -> Runnable:
    attend = functools.partial(jpa.ragged_attention, implementation=implementation)
    return Runnable(_both_passes(attend, *data.arrays, jpa.Batch.unpaged(data.lengths)), as_rows)


def dense(data: Packed) -> Runnable:
    """On the padded batch. cuDNN is given the lengths, so that it can skip the padding."""
    has_cudnn = jax.default_backend() == "gpu" and not is_before_ampere()
    skips = has_cudnn and np.ptp(data.lengths) > 0

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array | None) -> jax.Array:
        return jax.nn.dot_product_attention(
            *(q, k, v),
            is_causal=True,
            query_seq_lengths=lengths,
            key_value_seq_lengths=lengths,
            implementation="cudnn" if has_cudnn else "xla",
        )

    step = _both_passes(attend, *data.padded(), data.lengths if skips else None)
    return Runnable(step, data.rows_of_padded)


def splash(data: Packed) -> Runnable:
    """Equal lengths as a batch, and others as one row with segment ids."""
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    rows = 1 if np.ptp(data.lengths) else len(data.lengths)
    arrays = [x.reshape(rows, -1, *x.shape[1:]).swapaxes(1, 2) for x in data.arrays]
    _, heads, length, dim = arrays[0].shape
    if length % 128:
        raise Unsupported("its rows are multiples of 128 tokens")
    names = "q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq"
    blocks: Any = {f"block_{name}": int(np.gcd(length, _SPLASH_BLOCK)) for name in names}
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([library.CausalMask((length, length))] * heads),
        block_sizes=library.BlockSizes(**blocks),
        interpret=jax.default_backend() == "cpu",
    )
    ids: Any = np.repeat(np.arange(len(data.lengths), dtype=np.int32), data.lengths)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, segments: Any) -> Any:
        return jax.vmap(kernel, (0, 0, 0, None))(q * dim**-0.5, k, v, segments)  # It has no scale.

    return Runnable(
        _both_passes(attend, *arrays, library.SegmentIds(ids, ids) if rows == 1 else None),
        lambda results: as_rows([x.swapaxes(1, 2).reshape(len(ids), -1) for x in results]),
    )


def sdpa(data: Packed) -> Runnable:
    """torch's, on the padded batch."""
    if importlib.util.find_spec("torch") is None:
        raise Unsupported("torch is not installed")
    peers = importlib.import_module("benchmarks.torch_peers")
    return peers.sdpa_training(data.padded(), data.rows_of_padded)


# With the platforms that each runs on.
PEERS: dict[str, tuple[Callable[[Packed], Runnable], tuple[str, ...]]] = {
    "jax dot_product_attention": (dense, ("cpu", "gpu")),
    "splash attention": (splash, ("tpu",)),
    "torch SDPA": (sdpa, ("cpu", "gpu")),
}


@functools.cache
def _expected(w: Workload) -> np.ndarray:
    data = Packed.random(w)
    exact = dataclasses.replace(data, arrays=[x.astype(jnp.float32) for x in data.arrays])
    return as_rows(ours("xla", exact).run())


def peers_here() -> dict[str, Any]:
    names = [name for name, (_, platforms) in PEERS.items() if jax.default_backend() in platforms]
    return {"status": "ok", "names": names}


def time_case(w: Workload, contender: str) -> dict[str, Any]:
    prepare = PEERS[contender][0] if contender in PEERS else functools.partial(ours, contender)
    try:
        return timed_and_checked(prepare(Packed.random(w)), _expected(w), _TOLERANCE)
    except Unsupported as reason:
        return {"status": "unsupported", "note": str(reason)}


def _line(w: Workload, contender: str, result: dict[str, Any], own: dict[str, Any]) -> str:
    cells = [f"{result['status']}: {result.get('note')}".replace("|", "/"), "", "", ""]
    if result["status"] == "ok":
        seconds = result["seconds"]
        rate = w.flops * _MATMULS / 2 / seconds / 1e12
        ratio = f"{seconds / own['seconds']:.2f}" if own["status"] == "ok" else ""
        cells = [f"{seconds * 1e3:.3f}", f"{result['spread']:.0%}", f"{rate:.4g}", ratio]
    return f"| {w.name} | {contender} | {' | '.join(cells)} |"


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 1 unless this device's backend has a correct result for every workload."""
    parser: argparse.ArgumentParser = common_options(__doc__)
    parser.add_argument(
        "--shrink", type=int, default=1, choices=[1, 2, 4, 8], help="divides the lengths, for a CPU"
    )
    args = parser.parse_args(argv)
    if not (chosen := [w for w in workloads(args.toy, args.shrink) if args.only in w.name]):
        parser.error(f"--only {args.only!r} matches no workload")

    worker = Worker(args.seconds)
    device = find_device(worker, args.case_seconds)
    backend, peers = device["backend"], worker.run(args.case_seconds, peers_here)["names"]
    print(f"{device['kind']}, jax {device['jax']}, {device['dtype']}.\n")
    print("| Workload | Contender | ms | Spread | TFLOP/s | Over ours |\n|---|---|--:|--:|--:|--:|")
    failed = False
    for w in chosen:
        results = {}
        for name in dict.fromkeys([backend, *peers, "xla"]):
            results[name] = worker.run(args.case_seconds, time_case, w, name)
            print(_line(w, name, results[name], results[backend]), flush=True)
        failed |= results[backend]["status"] != "ok"
    worker.close()
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
