"""The types in the operations' overloads, by which a type checker follows `return_lse`.

Each `TypedDict` here is an operation's options together with its other keywords.
"""

from typing import Required

import jax
from jax.typing import ArrayLike

from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.options import CacheOptions, Options
from jax_paged_attn.sharding.axis import Mesh

OutAndLSE = tuple[jax.Array, jax.Array]


class PagedKeywords(CacheOptions, total=False):
    scale: float | None
    layer: ArrayLike | None
    implementation: Implementation


class MLAKeywords(CacheOptions, total=False):
    scale: Required[float]
    indices: ArrayLike | None
    layer: ArrayLike | None
    implementation: Implementation


class RaggedKeywords(Options, total=False):
    scale: float | None
    dropout_rate: float
    dropout_rng: jax.Array | None
    implementation: Implementation
    mesh: Mesh | None
    head_axis: str
