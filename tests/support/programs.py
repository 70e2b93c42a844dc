"""Small programs that between them call every operation, for running under JAX's modes.

Each takes a backend and returns a function and its arguments. The first argument is one to map
over, and changes the result.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jax_paged_attn as jpa

TOKENS, HEADS, DIM, PAGE, KEYS = 16, 2, 64, 16, 32
SEQS = [9, 1, 0], [25, 18, 0], [[0, 1], [0, 2], []]  # They share their first page.


def normal(*shape, dtype=jnp.bfloat16):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def paged_batch(**options):
    return jpa.Batch.create(*SEQS, page_size=PAGE, max_tokens=TOKENS, **options)


def filled_cache(*layers, dtype=jnp.bfloat16, **scales):
    pages = normal(*layers, 4, 1, PAGE, DIM, dtype=dtype)
    return jpa.KVCache.from_pages(pages, pages[..., ::-1], **scales)


def score_mod(scores, at):
    return scores + jnp.where(at.kv_pos % 2 == 0, 0.5, -1.0)


def mask_mod(at):
    return (at.kv_pos + at.head) % 5 != 0


def step(backend):
    def run(q, cache, batch):
        cache = jpa.write_kv(cache, q[:, :1], q[:, 1:], batch, implementation=backend)
        return jpa.paged_attention(q, cache, batch, implementation=backend), cache.to_pages()

    return run, (normal(TOKENS, HEADS, DIM), filled_cache(), paged_batch())


def options(backend):
    def run(q, cache, batch, layer):
        cache = jpa.write_kv(cache, q[:, :1], q[:, 1:], batch, layer, backend)
        return jpa.shared_prefix_attention(
            q,
            cache,
            batch,
            PAGE,
            layer=layer,
            sliding_window=20,
            logits_soft_cap=5.0,
            alibi_slopes=jpa.alibi_slopes(HEADS),
            sqrt_alibi=True,
            sinks=[0.5, 1],
            score_mod=score_mod,
            mask_mod=mask_mod,
            q_scale=0.5,
            output_scale=[2, 3],
            return_lse=True,
            implementation=backend,
        )

    cache = filled_cache(2, dtype=jnp.float8_e4m3fn, k_scale=0.5, v_scale=2)
    return run, (normal(TOKENS, HEADS, DIM), cache, paged_batch(), 1)


def mask_and_bias(backend):
    def run(bias, q, cache, batch, parents):
        mask, batch = jpa.masks.draft_tree(batch, parents)
        return jpa.paged_attention(q, cache, batch, mask=mask, bias=bias, implementation=backend)

    parents = np.array([-1, 0, 0, 1, 1, 2, 2, 3, 3] + [-1] * 7)
    bias, q = normal(TOKENS, HEADS, KEYS), normal(TOKENS, HEADS, DIM)
    return run, (bias, q, filled_cache(), paged_batch(), parents)


def latent(backend):
    def run(q, q_rope, batch):
        cache = jpa.LatentCache.create(num_pages=4, page_size=PAGE, latent_dim=128, rope_dim=64)
        cache = jpa.write_latent(cache, q[:, 0], q_rope[:, 0], batch, implementation=backend)
        out = jpa.mla_attention(q, q_rope, cache, batch, scale=0.1, implementation=backend)
        return out, jpa.read_latent(cache, batch, 0)

    return run, (normal(TOKENS, HEADS, 128), normal(TOKENS, HEADS, 64), paged_batch())


def gradients(backend, with_bias=True):
    def loss(q, sinks, slopes, bias, batch):
        out, lse = jpa.ragged_attention(
            q,
            q[:, :1],
            q[:, 1:],
            batch,
            sinks=sinks,
            alibi_slopes=slopes,
            bias=bias if with_bias else None,
            score_mod=score_mod,
            dropout_rate=0.25,
            dropout_rng=jax.random.key(np.uint32(0)),
            return_lse=True,
            implementation=backend,
        )
        return out.astype(jnp.float32).sum() + lse[:12].sum()

    per_head, bias = normal(HEADS, dtype=np.float32), normal(TOKENS, 1, TOKENS)
    batch = jpa.Batch.unpaged([7, 5], max_tokens=TOKENS)
    args = normal(TOKENS, HEADS, DIM), per_head, abs(per_head), bias, batch
    return jax.grad(loss, (0, 1, 2, 3)), args


def gradients_by_kernels(backend):
    """A bias leaves the backward pass to XLA."""
    return gradients(backend, with_bias=False)


def sparse(backend):
    def run(q, pages, batch):
        keys = jpa.LatentCache.from_pages(pages, pages[..., :0])
        indices = jpa.lightning_index(q, q[..., 0], keys, batch, top_k=6, sliding_window=12)
        cache = jpa.LatentCache.from_pages(pages, pages[..., :32]).with_scales(2, 0.5)
        out = jpa.mla_attention(
            q, q[..., :32], cache, batch, scale=0.1, indices=indices, implementation=backend
        )
        return indices, out, cache.to_pages()

    return run, (normal(TOKENS, HEADS, DIM), normal(4, PAGE, DIM), paged_batch())


def caches(_):
    def run(k, batch, ids):
        scale = jpa.calibrate_scale(k, jnp.int8, batch, per_head=True)
        sizes = {"num_pages": 4, "page_size": PAGE, "num_kv_heads": HEADS, "head_dim": DIM}
        cache = jpa.KVCache.create(**sizes, dtype=jnp.int8, k_scale=scale, v_scale=1, num_layers=2)
        cache = jpa.write_kv(cache.with_scales(v_scale=0.1), k, k, batch, 1)
        cache = jpa.copy_slots(jpa.copy_pages(cache, ids, ids + 1), ids + PAGE, ids)
        return jpa.read_kv(cache, batch, ids[0], 1), cache.to_pages("NHD")

    return run, (normal(TOKENS, HEADS, DIM), paged_batch(), np.array([1, 2]))


def batches(_):
    def run(x, q_lens, table):
        valid = x[..., 0] > 0
        padded = jpa.Batch.from_padded(valid, None, table, PAGE)
        cu_q_lens, rows = jnp.pad(q_lens.cumsum(), (1, 0)), jnp.arange(TOKENS)
        given = jpa.Batch.from_arrays(
            cu_q_lens, q_lens, table, page_size=PAGE, max_tokens=TOKENS, positions=rows, slots=rows
        )
        made = [
            padded,
            padded.advance(),
            padded.advance(valid[:, 0]),
            given,
            given.with_page_table(table[::-1]),
            jpa.Batch.unpaged(q_lens, max_tokens=TOKENS),
            paged_batch().advance([True]),
        ]
        ids = valid.astype(q_lens.dtype)
        masks = jpa.masks.spans(padded, ids), jpa.masks.start_rows(padded, ids)
        derived = padded.q_lens, padded.last_tokens, padded.token_mask
        return made, masks, derived, padded.unpack(padded.pack(x))

    return run, (normal(2, 8, 3), np.array([3, 5]), np.array([[0], [1]]))


def helpers(_):
    def run(x, table, batch):
        lse = x[..., 0]
        return (
            jpa.apply_rope(x, batch.positions),
            jpa.apply_rope(x, batch.positions, interleaved=True, frequencies=np.ones(DIM // 2)),
            jpa.apply_rope(x, batch.positions, tables=(table, table)),
            jpa.merge_attention(x, lse, x[::-1].astype(jnp.float32), lse[::-1]),
            jpa.attention_weights(x, filled_cache(), batch),
            jpa.attention_weights(x, x, jpa.Batch.unpaged([TOKENS])),
        )

    return run, (normal(TOKENS, HEADS, DIM), normal(KEYS, 8), paged_batch())


ON_KERNELS = [step, options, mask_and_bias, latent, gradients, gradients_by_kernels]
ON_XLA_ALONE = [sparse, caches, batches, helpers]
