"""The kernels that one `Decoder` layer launches on a GPU, read from the compiled step."""

import collections
import dataclasses
import re
from typing import Any

import jax
from flax import nnx

import jax_paged_attn as jpa
from jax_paged_attn.diagnostics import chips

# HLO instructions that only name a buffer.
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}
_CONTROL_FLOW = {"while", "conditional", "call"}
_LAYERS = 4, 5  # In a shallower model XLA fuses across the layers, and the difference is erratic.


def launches(hlo: str) -> list[str]:
    """A description of each kernel or copy that a compiled program launches, in order."""
    entry = hlo[hlo.index("\nENTRY ") :].partition("\n}")[0]
    found = []
    for line in entry.splitlines()[2:]:
        parts = re.match(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\(", line)
        if not parts or parts[3] in _CONTROL_FLOW:
            raise ValueError(f"cannot count the launches of {line.strip()[:200]}")
        name, result, opcode = parts.groups()
        if opcode not in _FREE:
            ours = opcode == "custom-call" and re.search(r'op_name="[^"]*/(paged_[a-z_]+)', line)
            name = ours[1] if ours else re.sub(r"[.\d]+$", "", name)
            found.append(f"{name} -> {re.sub(r'{.*?}', '', result)}")
    return found


def step_launches(chip: str, config: jpa.models.DecoderConfig, batch: jpa.Batch) -> list[str]:
    model: Any = nnx.eval_shape(lambda: jpa.models.Decoder(config, rngs=nnx.Rngs(0)))
    caches = jax.eval_shape(lambda: model.init_caches(num_pages=4096, page_size=batch.page_size))
    token_ids = jax.ShapeDtypeStruct((batch.max_tokens,), "int32")
    step = jpa.make_step(model)
    return launches(
        chips.compile_for(chip, step, nnx.state(model), token_ids, caches, batch).as_text()
    )


def layer_launches(
    chip: str, config: jpa.models.DecoderConfig, batch: jpa.Batch
) -> tuple[collections.Counter[str], int]:
    """The launches that one more layer adds to a step, and how many a step has besides its layers'.

    A count is negative where the deeper model fuses something differently.
    """
    fewer, more = (
        step_launches(chip, dataclasses.replace(config, num_layers=n), batch) for n in _LAYERS
    )
    added = collections.Counter(more)
    added.subtract(fewer)
    return added, len(fewer) - _LAYERS[0] * added.total()
