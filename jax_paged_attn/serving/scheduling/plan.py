"""What the scheduler asks of the device in one step."""

import array
import dataclasses

import numpy as np

from jax_paged_attn.serving.scheduling.generation import Generation


def _ints() -> "array.array[int]":
    """Unlike a list, it goes to and from NumPy as one block."""
    return array.array("i")


@dataclasses.dataclass(slots=True)
class Plan:
    """Each generation draws a token after its known ones, and one after each of its drafts."""

    generations: list[Generation] = dataclasses.field(default_factory=list)
    seats: "array.array[int]" = dataclasses.field(default_factory=_ints)
    kv_lens: "array.array[int]" = dataclasses.field(default_factory=_ints)
    q_lens: dict[int, int] = dataclasses.field(default_factory=dict)  # By index, where not 1.
    admitted: list[int] = dataclasses.field(default_factory=list)  # Indices.
    drafts: dict[Generation, list[int]] = dataclasses.field(default_factory=dict)
    partway: set[Generation] = dataclasses.field(default_factory=set)  # Their draws are void.
    preempted: list[Generation] = dataclasses.field(default_factory=list)  # To make room for it.

    # Packed. `~i` stands for the previous step's draw `i`, which the host may not have seen yet.
    tokens: "array.array[int]" = dataclasses.field(default_factory=_ints)
    embeds: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # By row.
    copies: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # Made first.

    def add(self, generation: Generation, seat: int, start: int, tokens: list[int]) -> None:
        """Runs `tokens` from position `start`."""
        for offset in range(len(tokens)) if generation.embeds else ():
            if (embed := generation.embeds.get(start + offset)) is not None:
                self.embeds[len(self.tokens) + offset] = embed
        if len(tokens) > 1:
            self.q_lens[len(self.generations)] = len(tokens)
        self.generations.append(generation)
        self.seats.append(seat)
        self.kv_lens.append(start + len(tokens))
        self.tokens.extend(tokens)
