"""Scenarios for a latent cache: one KV head, whose V is the start of its K."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jax_paged_attn as jpa
from tests.support.absent_chips import compile_for
from tests.support.scenario import Scenario, Shapes

SCALE = 0.09


def shapes(heads=2, latent_dim=128, rope_dim=64, **sizes):
    return Shapes(heads, 1, latent_dim + rope_dim, latent_dim, **sizes)


def with_keys(scenario, keys):
    values = [k[..., : scenario.shapes.v_head_dim] for k in keys]
    return dataclasses.replace(scenario, k=list(keys), v=values)


def random(shapes, lengths, seed=0):
    scenario = Scenario.random(shapes, lengths, seed)
    return with_keys(scenario, scenario.k)


def paged(scenario, poison=np.nan):
    """`(q_latent, q_rope, cache, batch)`, with junk wherever nothing may be read."""
    (q, whole, batch), latent_dim = scenario.paged(poison), scenario.shapes.v_head_dim
    pages = np.split(np.asarray(whole.to_pages("NHD")[0])[:, :, 0], [latent_dim], axis=-1)
    return *jnp.split(q, [latent_dim], axis=-1), jpa.LatentCache.from_pages(*pages), batch


def attend(backend, operands, **options):
    options = {"scale": SCALE, "return_lse": True, "implementation": backend} | options
    return tuple(map(np.asarray, jpa.mla_attention(*operands, **options)))


def latent_step(batch, heads, latent_dim, rope_dim, dtype, **options):
    """A jitted write and attention, with the cache donated, and then its arguments."""
    sizes = {"latent_dim": latent_dim, "rope_dim": rope_dim, "page_size": batch.page_size}
    cache = jax.eval_shape(lambda: jpa.LatentCache.create(num_pages=8192, dtype=dtype, **sizes))
    wide = dtype if cache.dtype.itemsize > 1 else "bfloat16"
    q = [jax.ShapeDtypeStruct((batch.max_tokens, heads, n), wide) for n in (latent_dim, rope_dim)]

    def step(cache, batch, *q):
        cache = jpa.write_latent(cache, *(x[:, 0] for x in q), batch)
        return cache, jpa.mla_attention(*q, cache, batch, scale=SCALE, **options)

    return jax.jit(step, donate_argnums=0), cache, batch, *q


def compile_latent(chip, *args, **options):
    return compile_for(chip, *latent_step(*args, **options))
