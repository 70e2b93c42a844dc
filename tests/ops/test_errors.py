"""Bad input is refused with an error that names the argument."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa

pytestmark = pytest.mark.every_jax

X = np.ones((3, 2, 8), np.float32)
LSE = np.zeros((3, 2), np.float32)


def cache(**options):
    sizes = {"num_pages": 4, "page_size": 4, "num_kv_heads": 2, "head_dim": 8}
    return jpa.KVCache.create(**sizes | options)


def batch(q_lens=(2, 1), kv_lens=(5, 1), table=([0, 1], [2]), **options):
    return jpa.Batch.create(q_lens, kv_lens, table, **{"page_size": 4} | options)


def arrays(cu=(0, 3), kv=(3,), table=((0,),), **options):
    return jpa.Batch.from_arrays(cu, kv, table, page_size=4, max_tokens=3, **options)


def attend(q=X, **options):
    return jpa.paged_attention(q, cache(), batch(), **options)


def write(batch):
    return jpa.write_kv(cache(), X, X, batch)


def layer(**options):
    return jpa.nn.PagedAttention(16, **{"num_heads": 2} | options, rngs=nnx.Rngs(0))


def ragged(k=X, **options):
    return jpa.ragged_attention(X, k, k, jpa.Batch.unpaged([2, 1]), **options)


def shared(prefix_len):
    return jpa.shared_prefix_attention(X, cache(), batch(), prefix_len)


VALUE_ERRORS = {
    "sliding_window must be at least 1, got 0; None switches": lambda: attend(sliding_window=0),
    "sliding_window must be at least 1, got -1": lambda: layer(sliding_window=-1),
    "local_window_size must be at least 0, got -1": lambda: attend(local_window_size=(-1, 0)),
    "local_window_size must be (left, right)": lambda: attend(local_window_size=(1, 2, 3)),
    "sliding_window or local_window_size, not both": lambda: ragged(
        sliding_window=2, local_window_size=(1, 1)
    ),
    "logits_soft_cap must be positive, got 0; None": lambda: attend(logits_soft_cap=0),
    "alibi_slopes must have one entry for each of 2 heads": lambda: attend(alibi_slopes=[1.0]),
    "alibi_slopes must be finite": lambda: attend(alibi_slopes=[1, np.nan]),
    "sqrt_alibi needs alibi_slopes": lambda: attend(sqrt_alibi=True),
    "sinks must have one entry for each of 2 heads": lambda: attend(sinks=np.zeros(3)),
    "mask covers 4 keys, but the batch needs 5": lambda: attend(mask=np.ones((3, 4), bool)),
    "mask must have shape [tokens=3, keys]": lambda: attend(mask=np.ones((2, 8), bool)),
    "bias covers 1 keys, but the batch needs 2": lambda: ragged(bias=np.ones((3, 1, 1), "f4")),
    "bias must have shape": lambda: attend(bias=np.ones((3, 3, 8), "f4")),
    "score_mod must be elementwise": lambda: attend(score_mod=lambda s, at: s.sum(axis=1)),
    "q_scale must be positive": lambda: attend(q_scale=0),
    "output_scale must be positive": lambda: attend(output_scale=[1, -1]),
    "out_dtype int8 needs an output_scale": lambda: attend(out_dtype=jnp.int8),
    "k_scale must be positive": lambda: cache(dtype=jnp.int8, k_scale=-1, v_scale=1),
    "v_scale must be a scalar or have one entry": lambda: cache(v_scale=[1, 2, 3]),
    "source has other scales": lambda: jpa.copy_pages(cache(k_scale=1), [0], [1], cache(k_scale=2)),
    "dst[0] is 16, but its cache has slots 0 to 15": lambda: jpa.copy_slots(cache(), [0], [16]),
    "sliding_window goes by the order of the rows": lambda: jpa.paged_attention(
        X, cache(), batch(positions=[0, 0, 0]), sliding_window=2
    ),
    "prefix_len is 2, but sequence 1 has only 1 keys": lambda: shared(2),
    "entry 0 of page_table is 0 for sequence 0 and 2 for another": lambda: shared(1),
    "k has 2 rows, but the batch's kv_lens add up to 3": lambda: ragged(X[:2]),
    "dropout_rng is needed": lambda: ragged(dropout_rate=0.1),
    "dropout_rate must be at least 0 and below 1": lambda: ragged(dropout_rate=1),
    "parents[1] is 1": lambda: jpa.masks.draft_tree(batch(), [-1, 1, -1]),
    "span_ids covers 3 keys": lambda: jpa.masks.spans(batch(), np.zeros((2, 3), int)),
    "starts has 1 rows": lambda: jpa.masks.start_rows(batch(), np.zeros((1, 8), int)),
    "the rows of tables": lambda: jpa.apply_rope(X, [0, 1, 3], tables=(LSE, LSE)),
    "call its attend": lambda: layer(shares_kv=True)(np.ones((3, 16), "f4"), cache(), batch()),
    "num_pages must be at least 1": lambda: cache(num_pages=0),
    "num_pages * page_size is 2147483648": lambda: cache(num_pages=2**20, num_layers=2**9),
    "layout must be one of": lambda: cache().to_pages("BHD"),
    "v_pages must have shape": lambda: jpa.KVCache.from_pages(X[None], X[None, :2]),
    "q_lens[1] is -1": lambda: batch(q_lens=[2, -1]),
    "kv_lens[0] is -5": lambda: batch(kv_lens=[-5, 1]),
    "kv_lens has 1 entries": lambda: batch(kv_lens=[5]),
    "page_table has 1 entries": lambda: batch(table=[[0, 1]]),
    "page_table row 0 lists 1 pages, but kv_len 5 needs 2": lambda: batch(table=[[0], [1, 2]]),
    "page_table row 1 has no page for position 0": lambda: batch(table=[[0, 1], [-1]]),
    "page_table row 0 lists 1 pages, but kv_len 9": lambda: arrays(kv=[9]),
    "max_tokens is 2": lambda: batch(max_tokens=2),
    "max_seqs is 1": lambda: batch(max_seqs=1),
    "max_pages is 1": lambda: batch(max_pages=1),
    "mode must be one of": lambda: batch(mode="prefill"),
    "q_lens[0] is 2": lambda: batch(mode="decode"),
    "positions has 2 entries": lambda: batch(positions=[0, 1]),
    "cu_q_lens must start at 0": lambda: arrays(cu=[1, 3]),
    "kv_len 5 needs 2": lambda: arrays(kv=[4]).advance(),
    "active has 3 entries": lambda: batch().advance([True] * 3),
    "cannot continue from positions=": lambda: batch(positions=[0, 1, 1]).advance(),
    "pack needs a batch made by": lambda: batch().pack(X),
    "page_table and page_size go together": lambda: jpa.Batch.from_padded([[1]], page_size=4),
    "batch has no page table": lambda: write(jpa.Batch.unpaged([3])),
    "batch has page_size 8": lambda: write(batch(page_size=8)),
    "page_table (or slots) sends row 2, of sequence 1, to page 4": lambda: write(
        batch(table=[[0, 1], [4]])
    ),
    "to an id beyond int32": lambda: write(batch(table=[[0, 1], [2**30]])),
    "writes slot 0 of page 1 twice": lambda: write(batch(table=[[0, 1], [1]])),
    "row 0 lists page 2 twice": lambda: write(batch([3], [7], [[2, 2]])),
    "writes slot 3 of page 0 twice": lambda: write(arrays(slots=[3, -1, 3])),
    "k must have shape [tokens=3, num_kv_heads=2": lambda: jpa.write_kv(
        cache(), X[:, :1], X, batch()
    ),
    "v must have shape [tokens=3": lambda: jpa.write_kv(cache(), X, X[:2], batch()),
    "layer is required": lambda: jpa.write_kv(cache(num_layers=2), X, X, batch()),
    "layer is 2": lambda: jpa.write_kv(cache(num_layers=2), X, X, batch(), 2),
    "layer is only for": lambda: attend(layer=0),
    "q must have shape [tokens=3, heads, head_dim=8]": lambda: attend(X[..., :4]),
    "q has 3 heads": lambda: attend(np.ones((3, 3, 8), np.float32)),
    "page_table row 0 needs entry 1": lambda: jpa.paged_attention(X, cache(num_pages=1), batch()),
    "needs entry 0 for kv_len 7, but it is -1": lambda: jpa.paged_attention(
        X, cache(), arrays(kv=[7], table=[[-1, 0]])
    ),
    "scale must be positive": lambda: attend(scale=0),
    "precision must be": lambda: attend(precision="great"),
    "implementation must be one of": lambda: attend(implementation="flash"),
    "seq is 2": lambda: jpa.read_kv(cache(), batch(), 2),
    "src[0] is 4": lambda: jpa.copy_pages(cache(), [4], [0]),
    "dst writes page 2 twice": lambda: jpa.copy_pages(cache(), [0, 1], [2, 2]),
    "src has 2 pages, but dst has 1": lambda: jpa.copy_pages(cache(), [0, 1], [2]),
    "source may differ": lambda: jpa.copy_pages(cache(), [0], [0], cache(head_dim=4)),
    "lse_b must have shape": lambda: jpa.merge_attention(X, LSE, X, LSE[:, :1]),
    "rotary_dim must be even": lambda: jpa.apply_rope(X, [0, 1, 2], rotary_dim=3),
    "x must have shape [tokens=2": lambda: jpa.apply_rope(X, [0, 1]),
    "block_kv must be a multiple of 128": lambda: jpa.backends.MosaicTPU(block_kv=64),
    "block_q must be 64 or 128": lambda: jpa.backends.MosaicGPU(block_q=32),
    "num_kv_heads 3 must divide": lambda: layer(num_kv_heads=3),
    "x must have shape [tokens=3, features=16]": lambda: layer()(X[:, 0], cache(), batch()),
    "temperature must be 0 or more": lambda: jpa.SamplingParams(temperature=float("nan")),
    "max_tokens must be at least 1": lambda: jpa.SamplingParams(max_tokens=0),
}
TYPE_ERRORS = {
    "mask must hold booleans": lambda: attend(mask=np.ones((3, 8))),
    "mask_mod must return one array of booleans": lambda: attend(mask_mod=lambda at: at.head),
    "score_mod must be a function": lambda: attend(score_mod=1.0),
    "int8 with a q_scale": lambda: attend(X.astype(np.int8)),
    "out_dtype is only for attention over a cache": lambda: ragged(out_dtype=jnp.float32),
    "page_size must be a Python int": lambda: cache(page_size=4.0),
    "dtype int8 needs k_scale and v_scale": lambda: cache(dtype=jnp.int8),
    "q_lens must hold integers": lambda: batch(q_lens=[2.0, 1.0]),
    "under jit use Batch.from_arrays": lambda: jax.jit(batch)(np.array([2, 1])),
    "max_tokens is required": lambda: jax.jit(jpa.Batch.unpaged)(np.array([2, 1])),
    "k must be bfloat16": lambda: jpa.write_kv(cache(), X.astype(int), X, batch()),
    "q must be an array": lambda: attend(X.tolist()),
    "cache must be a KVCache": lambda: jpa.paged_attention(X, batch(), cache()),
    "scale must be a static number": lambda: jax.jit(lambda s: attend(scale=s))(1.0),
    "implementation must be None, a name or": lambda: attend(implementation=jpa.backends.XLA),
    "model must have a method init_caches": lambda: jpa.make_step(layer()),
}


@pytest.mark.parametrize("message", VALUE_ERRORS)
def test_value_error(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        VALUE_ERRORS[message]()


@pytest.mark.parametrize("message", TYPE_ERRORS)
def test_type_error(message):
    with pytest.raises(TypeError, match=re.escape(message)):
        TYPE_ERRORS[message]()


def test_a_gradient_is_refused():
    with pytest.raises(NotImplementedError, match="no gradient on xla"):
        jax.grad(lambda q: attend(q, implementation="xla").sum())(X)
