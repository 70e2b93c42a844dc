"""Prints the table of docs/sharding.md: the memory that a model leaves for its KV cache.

It covers common TPU slices and GPU hosts. The sizes are those of the arrays that the library would
make. Nothing is allocated or run.
"""

import dataclasses
import math
from collections.abc import Iterator

import jax
from flax import nnx

import jax_paged_attn as jpa
from jax_paged_attn.nn.parallel import placements
from jax_paged_attn.serving.caches import Footprint
from jax_paged_attn.serving.config.sizing import ACCELERATOR_SHARE

_8B = jpa.models.DecoderConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_layers=32,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
)
MODELS = {
    "Llama-3-8B": _8B,
    "Llama-3-70B": dataclasses.replace(
        _8B, hidden_size=8192, intermediate_size=28672, num_layers=80, num_heads=64
    ),
}
_GIGABYTES = {"v5e": 16, "v6e": 32, "v5p": 95, "H100": 80}  # Nominal, of one chip.
_SLICES = {
    "Llama-3-8B": [("v5e", 4), ("v5e", 8), ("v6e", 1), ("v6e", 4), ("H100", 1), ("H100", 2)],
    "Llama-3-70B": [("v5e", 8), ("v5e", 16), ("v6e", 8), ("v5p", 4), ("H100", 4), ("H100", 8)],
}
_PAGE_SIZE = 128


def _per_chip(config: jpa.models.DecoderConfig, chips: int) -> tuple[int, int, int]:
    """One chip's bytes of the weights, and of a token in a bfloat16 and in a float8 cache."""
    mesh = jax.sharding.AbstractMesh((chips,), ("model",))
    one_layer = dataclasses.replace(config, num_layers=1)
    model = nnx.eval_shape(lambda: jpa.models.Decoder(one_layer, rngs=nnx.Rngs(0), mesh=mesh))
    specs, weights = {path: x.spec for path, x in placements(model).items()}, 0
    for path, param in nnx.to_flat_state(nnx.state(model)):
        shard = jax.NamedSharding(mesh, specs.get(path, jax.P())).shard_shape(param.shape)
        layers = config.num_layers if path[0] == "layers" else 1
        weights += layers * math.prod(shard) * param.dtype.itemsize

    def token(dtype: str) -> int:
        page = jax.eval_shape(
            lambda: model.init_caches(num_pages=1, page_size=_PAGE_SIZE, dtype=dtype)
        )
        return config.num_layers * Footprint.of(page).page_bytes[None] // _PAGE_SIZE

    return weights, token("bfloat16"), token("float8_e4m3fn")


def table() -> Iterator[str]:
    yield (
        "| Model | Slice | GB a chip | Weights, GB a chip | Bytes a token a chip "
        "| Tokens, bfloat16 | Tokens, float8 |"
    )
    yield "|---|---|--:|--:|--:|--:|--:|"
    for name, slices in _SLICES.items():
        for chip, count in slices:
            weights, *token = _per_chip(MODELS[name], count)
            pool = ACCELERATOR_SHARE * (_GIGABYTES[chip] * 10**9 - weights)
            pages = (int(pool / (size * _PAGE_SIZE)) for size in token)
            fit = " | ".join(f"{n * _PAGE_SIZE:,}" if n > 0 else "none" for n in pages)
            yield (
                f"| {name} | {count} x {chip} | {_GIGABYTES[chip]} | {weights / 1e9:.1f} "
                f"| {token[0]:,} | {fit} |"
            )


if __name__ == "__main__":
    print(*table(), sep="\n")
