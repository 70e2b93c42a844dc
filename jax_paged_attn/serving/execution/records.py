"""Named fields in one int32 array, so that they cross between host and device in one transfer.

A NumPy structured dtype of 32-bit fields gives the layout. The host reads and writes the fields by
name, as any structured array; these functions do the same on the device.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_WORD = 4  # Bytes.


def as_words(records: np.ndarray) -> np.ndarray:
    """A view of them, with a last axis of int32 words."""
    return records[..., None].view(np.int32)


def as_records(words: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The inverse of `as_words`."""
    return np.ascontiguousarray(words).view(dtype)[..., 0]


def unpack(words: jax.Array, dtype: np.dtype) -> Any:
    """On the device: a dict of the fields. One that is itself a record is a dict too."""
    if dtype.fields is None:
        return lax.bitcast_convert_type(words[..., 0], dtype)
    fields = {}
    for name, (field, offset, *_) in dtype.fields.items():
        own = words[..., offset // _WORD : (offset + field.itemsize) // _WORD]
        shape = *own.shape[:-1], *field.shape, own.shape[-1] // math.prod(field.shape)
        fields[name] = unpack(own.reshape(shape), field.base)
    return fields


def pack(fields: Mapping[str, jax.Array], dtype: np.dtype) -> jax.Array:
    """On the device: the inverse of `unpack`, for records of scalars."""
    words = [lax.bitcast_convert_type(fields[name], jnp.int32) for name in dtype.names or ()]
    return jnp.stack(words, axis=-1)
