"""The keys under which the prefix cache lists pages and states."""

import array
import hashlib

from jax_paged_attn.serving.scheduling.continuation import Continuation


def page_keys(continuation: Continuation, count: int, page_size: int) -> list[bytes]:
    """At least `count` keys, each a digest of all that its page's K and V depend on.

    That is the salt, any encoder's input, and every token and embedding up to the page's end. The
    weights are left out, since the engine empties the cache when they change.
    """
    keys = continuation.page_keys
    if len(keys) >= count:
        return keys
    key, first = keys[-1] if keys else root_key(continuation), len(keys) * page_size
    tokens = array.array("i", continuation.tokens[first : count * page_size])
    for start in range(0, len(tokens), page_size):
        content = key + tokens[start : start + page_size].tobytes()
        if continuation.embeds:
            for offset in range(page_size):
                if (embed := continuation.embeds.get(first + start + offset)) is not None:
                    content += offset.to_bytes(4) + embed.tobytes()
        key = hashlib.blake2b(content, digest_size=32).digest()
        keys.append(key)
    return keys


def root_key(continuation: Continuation) -> bytes:
    return hashlib.blake2b(ascii(continuation.context).encode(), digest_size=32).digest()
