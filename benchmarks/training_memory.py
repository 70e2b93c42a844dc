"""What `remat` and `Decoder.logprobs` save in a training step. Nothing is run or allocated.

python -m benchmarks.training_memory [--model NAME] [--batch 8] [--length 1024] [--compile]
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_paged_attn as jpa
from jax_paged_attn.models.checkpoint import abstract_model

Loss = Callable[[Any, jax.Array, jpa.Batch], jax.Array]


def whole_logits(model: Any, ids: jax.Array, batch: jpa.Batch) -> jax.Array:
    logprobs = jax.nn.log_softmax(model.logits(model(ids, None, batch)[0]))
    return -jnp.take_along_axis(logprobs, jnp.roll(ids, -1)[:, None], axis=1).mean()


def chunked(model: Any, ids: jax.Array, batch: jpa.Batch) -> jax.Array:
    return -model.logprobs(model(ids, None, batch)[0], jnp.roll(ids, -1)).mean()


def saved_bytes(loss: Loss, model: Any, ids: jax.Array, batch: jpa.Batch) -> int:
    """What the forward pass keeps for the backward pass, apart from the weights themselves."""

    def residuals(model: Any, ids: jax.Array, batch: jpa.Batch) -> Any:
        return jax.vjp(lambda model: loss(model, ids, batch), model)[1]

    jaxpr = jax.make_jaxpr(residuals)(model, ids, batch).jaxpr
    inputs = set(map(id, jaxpr.invars))
    kept: dict[int, Any] = {id(x): x.aval for x in jaxpr.outvars if id(x) not in inputs}
    return sum(x.size * x.dtype.itemsize for x in kept.values())


def temporary_bytes(loss: Loss, *operands: Any) -> int:
    analysis: Any = jax.jit(jax.grad(loss)).lower(*operands).compile().memory_analysis()
    return analysis.temp_size_in_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--dtype", default="bfloat16", help="of the computation")
    parser.add_argument("--compile", action="store_true", help="also give the compiler's figure")
    args = parser.parse_args()

    batch = jpa.Batch.unpaged([args.length] * args.batch)
    ids: Any = jax.ShapeDtypeStruct((batch.max_tokens,), np.int32)
    print(f"jax {jax.__version__} for {jax.default_backend()}, in GB\n")
    print("| `remat` | Loss | Saved for the backward pass | The compiled step's temporaries |")
    print("|---|---|--:|--:|")
    for remat, loss in (False, whole_logits), (True, whole_logits), (True, chunked):
        model = abstract_model(args.model, args.dtype, param_dtype=jnp.float32, remat=remat)
        saved = saved_bytes(loss, model, ids, batch) / 1e9
        compiled = f"{temporary_bytes(loss, model, ids, batch) / 1e9:.2f}" if args.compile else ""
        print(f"| {remat} | {loss.__name__} | {saved:.2f} | {compiled} |", flush=True)


if __name__ == "__main__":
    main()
