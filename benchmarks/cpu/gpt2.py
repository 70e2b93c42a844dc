"""GPT-2 twice: as a function that knows nothing of caches, and ported by hand to our layers."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jax_paged_attn as jpa

NAME = "openai-community/gpt2"
VOCAB, POSITIONS, WIDTH, HEADS, LAYERS = 50257, 1024, 768, 12, 12

Weights = dict[str, jax.Array]


def load_weights() -> Weights:
    """By the checkpoint's names. It is a download of 550 MB."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    stored = load_file(hf_hub_download(NAME, "model.safetensors"))
    return {name: jax.device_put(x) for name, x in stored.items() if ".attn.bias" not in name}


def forward(weights: Weights, tokens: jax.Array, positions: jax.Array) -> jax.Array:
    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
    for block in (f"h.{i}" for i in range(LAYERS)):
        qkv = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
        q, k, v = jnp.split(qkv.reshape(*tokens.shape, 3 * HEADS, -1), 3, axis=2)
        attended = jpa.dot_product_attention(q, k, v, is_causal=True)
        x += dense(f"{block}.attn.c_proj", attended.reshape(x.shape))
        wide = dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))
        x += dense(f"{block}.mlp.c_proj", jax.nn.gelu(wide))
    return norm("ln_f", x) @ weights["wte.weight"].T


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.ln_1 = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.attn = jpa.nn.PagedAttention(
            WIDTH, num_heads=HEADS, use_bias=True, rope_base=None, rngs=rngs
        )
        self.ln_2 = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array, cache: Any, batch: jpa.Batch) -> tuple[jax.Array, Any]:
        attended, cache = self.attn(self.ln_1(x), cache, batch)
        x = x + attended
        return x + self.down(nnx.gelu(self.up(self.ln_2(x)))), cache


class HandPort(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.wte = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.wpe = nnx.Embed(POSITIONS, WIDTH, rngs=rngs)
        self.h = nnx.List(Block(rngs) for _ in range(LAYERS))
        self.ln_f = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def init_caches(self, *, num_pages: int, page_size: int) -> list[jpa.KVCache]:
        return [b.attn.init_cache(num_pages=num_pages, page_size=page_size) for b in self.h]

    def __call__(self, token_ids: jax.Array, caches: Any, batch: jpa.Batch) -> tuple[Any, Any]:
        x, written = self.wte(token_ids) + self.wpe(batch.positions), []
        for block, cache in zip(self.h, caches, strict=True):
            x, cache = block(x, cache, batch)
            written.append(cache)
        return self.ln_f(x), written

    def logits(self, hidden: jax.Array) -> jax.Array:
        return self.wte.attend(hidden)


def hand_port(weights: Weights) -> HandPort:
    renamed = {"qkv": "c_attn", "out": "c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
    renamed |= dict.fromkeys(["kernel", "scale", "embedding"], "weight")
    model = nnx.eval_shape(lambda: HandPort(nnx.Rngs(0)))
    for path, param in nnx.to_flat_state(nnx.state(model)):
        param.set_value(weights[".".join(renamed.get(str(part), str(part)) for part in path)])
    return model
