"""What `jax-paged-attn check` runs: every kernel and every option, in few compilations."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_paged_attn.backends.call import Call, describe_call
from jax_paged_attn.batch import Batch, Mode
from jax_paged_attn.cache import KVCache, LatentCache
from jax_paged_attn.comparison.data import Lengths
from jax_paged_attn.options import FIELDS
from pallas_kernels.variant import At

DROPOUT_RATE = 0.25
_TOP_K = 48


@dataclasses.dataclass(frozen=True)
class Shapes:
    """A case's static sizes, dtype and mode. Cases that share them can share an executable."""

    q_heads: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    v_head_dim: int = 64
    page_size: int = 16
    dtype: DTypeLike = jnp.bfloat16
    mode: Mode = "mixed"
    max_tokens: int = 32
    max_seqs: int = 8
    max_kv_len: int = 128


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    shapes: Shapes  # For a latent, `head_dim` is the rotated key's and `v_head_dim` the latent's.
    lengths: Lengths
    options: tuple[str, ...] = ()  # Names from `backends.call.OPTIONS`.
    is_causal: bool = True
    return_lse: bool = True
    cache_dtype: str | None = None
    q_dtype: str | None = None  # Of an 8-bit `q`. The output is then rounded to it too.
    stacked: bool = False
    shared_prefix: bool = False
    batch_invariant: bool = False
    ragged: bool = False  # Whether it has no cache, as in `ragged_attention`.
    gradients: bool = False

    def without(self, options: Collection[str]) -> "Case":
        """This case without `options`, so that a backend that lacks them is checked on the rest."""
        needs = {name: option.needs for name, option in FIELDS.items()}
        kept = tuple(x for x in self.options if x not in options and needs.get(x) not in options)
        scaled = "q_scale" in kept and "output_scale" in kept
        return dataclasses.replace(self, options=kept, q_dtype=self.q_dtype if scaled else None)

    def call(self) -> Call:
        """This case as a `Call`, with shapes or placeholders for its arrays."""
        s = self.shapes
        cache, batch = jax.eval_shape(self._cache), jax.eval_shape(self._batch)
        q: Any = jax.ShapeDtypeStruct(
            (s.max_tokens, s.q_heads, cache.storage.format.q_dim), s.dtype
        )
        per_head, size = np.ones(s.q_heads, np.float32), (s.max_tokens, s.max_kv_len)
        keywords: dict[str, dict[str, Any]] = {
            "local_window_size": {"local_window_size": (150, 20)},
            "logits_soft_cap": {"logits_soft_cap": 3.0},
            "alibi_slopes": {"alibi_slopes": per_head},
            "sqrt_alibi": {"sqrt_alibi": True},
            "sinks": {"sinks": per_head},
            "mask": {"mask": jax.ShapeDtypeStruct(size, bool)},
            "bias": {"bias": jax.ShapeDtypeStruct((size[0], s.q_heads, size[1]), np.float32)},
            "score_mod": {"score_mod": _score_mod},
            "mask_mod": {"mask_mod": _mask_mod},
            "q_scale": {"q_scale": per_head},
            "output_scale": {"output_scale": per_head, "out_dtype": self.q_dtype},
        }
        chosen: Any = {k: x for name in self.options for k, x in keywords.get(name, {}).items()}
        chosen |= {"is_causal": self.is_causal, "return_lse": self.return_lse}
        call = describe_call(q, cache, batch, layer=1 if self.stacked else None, **chosen)
        # The rest are set by the operations other than `paged_attention`.
        fields: dict[str, Any] = {"consecutive_pages": self.ragged}
        if "dropout_rate" in self.options:
            fields |= {"dropout_rate": DROPOUT_RATE, "dropout_seeds": per_head.astype(np.int32)}
        if "indices" in self.options:
            fields["indices"] = jax.ShapeDtypeStruct((s.max_tokens, _TOP_K), np.int32)
        if self.shared_prefix:
            fields["prefix_len"] = np.int32(0)
        return call.replace(**fields)

    def _cache(self) -> KVCache:
        s = self.shapes
        scale = "per_token" if "token_scales" in self.options else 1.0
        common: dict[str, Any] = {
            "num_pages": 1,
            "page_size": s.page_size,
            "dtype": self.cache_dtype or s.dtype,
            "num_layers": 2 if self.stacked else None,
            **dict.fromkeys(["k_scale", "v_scale"], scale if self.cache_dtype else None),
        }
        if "latent" in self.options:
            latents = LatentCache.create(latent_dim=s.v_head_dim, rope_dim=s.head_dim, **common)
            return KVCache(latents.storage)
        return KVCache.create(
            num_kv_heads=s.kv_heads, head_dim=s.head_dim, v_head_dim=s.v_head_dim, **common
        )

    def _batch(self) -> Batch:
        s = self.shapes
        sizes = {"max_tokens": s.max_tokens, "max_seqs": s.max_seqs}
        table = np.zeros((1, -(-s.max_kv_len // s.page_size)), np.int32)
        return Batch.create(
            [0], [0], table, page_size=s.page_size, max_pages=table.size, mode=s.mode, **sizes
        )


def _score_mod(scores: jax.Array, at: At) -> jax.Array:
    return scores * (1 - at.head / 8) + (at.q_pos - at.kv_pos) / 64 - at.seq / 2


def _mask_mod(at: At) -> jax.Array:
    return (at.kv_pos + at.q_pos + at.head + at.seq) % 5 != 0


# These reach each GPU kernel: above 64 packed rows Hopper's prefill has two consumer warpgroups,
# and from 512 keys on a tile can be split.
_SMOL = Shapes(q_heads=9, kv_heads=3, max_tokens=48)
_LONG = Shapes(2, 1, 128, 128, page_size=64, max_tokens=160, max_kv_len=2048)
_UNEVEN = Shapes(3, 3, 80, 96, page_size=32, mode="extend")
_WIDE = Shapes(4, 2, page_size=32, max_tokens=96, max_seqs=4, max_kv_len=384)
_NARROW = dataclasses.replace(_WIDE, max_tokens=48)
_PREFILL = dataclasses.replace(_WIDE, mode="extend")
_LATENT = dataclasses.replace(_NARROW, q_heads=8, kv_heads=1, v_head_dim=512)

_WIDE_BATCH = [(1, 70), (85, 260), (5, 45), (1, 330)]
_NARROW_BATCH = [(1, 5), (37, 200), (0, 9), (1, 330)]
_POSITIONAL = "local_window_size", "logits_soft_cap", "alibi_slopes", "sinks"
_SCALES = "q_scale", "output_scale"

CASES = (
    Case(
        "prefill, decode and idle rows mixed",
        _SMOL,
        [(1, 3), (21, 50), (0, 9), (1, 100), (17, 17)],
    ),
    Case("lengths at the edges of pages", _SMOL, [(1, 16), (1, 17), (2, 33), (1, 1), (0, 0)]),
    Case("nothing but padding", _SMOL, [(0, 0)] * 5),
    Case("a chunk deep in a long context", _LONG, [(3, 5), (150, 700), (1, 1700)]),
    Case("decode only", dataclasses.replace(_LONG, mode="decode"), [(1, 2), (0, 7), (1, 513)]),
    Case("heads of 80, values of 96", _UNEVEN, [(13, 33), (1, 70)]),
    Case(
        "window, cap, ALiBi, sinks and mods",
        _WIDE,
        _WIDE_BATCH,
        (*_POSITIONAL, "score_mod", "mask_mod"),
    ),
    Case(
        "non-causal, mask, bias, sqrt ALiBi",
        _WIDE,
        _WIDE_BATCH,
        ("local_window_size", "alibi_slopes", "sqrt_alibi", "mask", "bias"),
        is_causal=False,
    ),
    Case(
        "float8_e4m3fn cache, q and output",
        _NARROW,
        _NARROW_BATCH,
        _SCALES,
        cache_dtype="float8_e4m3fn",
        q_dtype="float8_e4m3fn",
    ),
    Case(
        "int8 cache, q and output",
        _NARROW,
        _NARROW_BATCH,
        _SCALES,
        cache_dtype="int8",
        q_dtype="int8",
    ),
    Case("per-token scales", _WIDE, _WIDE_BATCH, ("token_scales",), cache_dtype="int8"),
    Case(
        "float8_e5m2 cache of two layers",
        _NARROW,
        _NARROW_BATCH,
        cache_dtype="float8_e5m2",
        stacked=True,
    ),
    Case(
        "float16, without an LSE",
        dataclasses.replace(_WIDE, dtype=jnp.float16),
        _WIDE_BATCH,
        return_lse=False,
    ),
    Case("float32", dataclasses.replace(_NARROW, dtype=jnp.float32), _NARROW_BATCH),
    Case("a shared prefix", _WIDE, _WIDE_BATCH, shared_prefix=True),
    Case("batch_invariant", _WIDE, _WIDE_BATCH, batch_invariant=True),
    Case("latents", _LATENT, _NARROW_BATCH, ("latent",)),
    Case("8-bit latents", _LATENT, _NARROW_BATCH, ("latent",), cache_dtype="float8_e4m3fn"),
    Case("latents chosen by indices", _LATENT, _NARROW_BATCH, ("latent", "indices")),
    Case("ragged, with dropout", _PREFILL, _WIDE_BATCH, ("dropout_rate",), ragged=True),
    Case("long ragged gradients", _LONG, [(3, 5), (150, 400)], ragged=True, gradients=True),
    Case(
        "ragged gradients, dropout and sinks",
        _PREFILL,
        [(70, 70), (3, 3), (19, 40)],
        ("dropout_rate", "sinks"),
        ragged=True,
        gradients=True,
    ),
)

# The same coverage in a third of the compilations, for a backend that takes every combination.
COMBINED_CASES = (
    *CASES[:3],
    Case(
        "options, int8 and a shared prefix",
        dataclasses.replace(_PREFILL, head_dim=80, v_head_dim=96),
        _WIDE_BATCH,
        (*_POSITIONAL, *_SCALES, "sqrt_alibi", "score_mod", "mask_mod", "mask", "bias"),
        is_causal=False,
        cache_dtype="int8",
        q_dtype="int8",
        stacked=True,
        shared_prefix=True,
    ),
    Case(
        "decode only: options, float8 latents",
        dataclasses.replace(_LATENT, mode="decode", max_tokens=4),
        [(1, 2), (0, 7), (1, 330)],
        (*_POSITIONAL, *_SCALES, "latent"),
        cache_dtype="float8_e4m3fn",
        q_dtype="float8_e4m3fn",
    ),
    Case(
        "batch_invariant latents in float32",
        dataclasses.replace(_LATENT, dtype=jnp.float32),
        _NARROW_BATCH,
        ("latent",),
        batch_invariant=True,
    ),
    Case(
        "indices, float16 and float8_e5m2",
        dataclasses.replace(_LATENT, dtype=jnp.float16),
        _NARROW_BATCH,
        ("latent", "indices"),
        return_lse=False,
        cache_dtype="float8_e5m2",
    ),
    next(case for case in CASES if "token_scales" in case.options),
    CASES[-1],
)
