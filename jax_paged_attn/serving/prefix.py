"""The prefix cache's keys."""

import array
import hashlib

from jax_paged_attn.serving.generation import Generation


def page_keys(generation: Generation, count: int, page_size: int) -> list[bytes]:
    """At least `count` keys, each a digest of all that its page's K and V depend on.

    That is the salt, and every token and embedding up to the page's end. The weights are left
    out, since the engine empties the cache when they change.
    """
    keys = generation.page_keys
    for start in range(len(keys) * page_size, count * page_size, page_size):
        digest = hashlib.sha256(keys[-1] if keys else _root(generation))
        digest.update(array.array("i", generation.tokens[start : start + page_size]))
        for position in range(start, start + page_size) if generation.embeds else ():
            if (embed := generation.embeds.get(position)) is not None:
                digest.update(array.array("i", (position, len(embed))).tobytes() + embed.tobytes())
        keys.append(digest.digest())
    return keys


def _root(generation: Generation) -> bytes:
    return hashlib.sha256(ascii(generation.params.cache_salt).encode()).digest()
