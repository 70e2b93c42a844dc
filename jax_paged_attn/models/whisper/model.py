"""Whisper's encoder and decoder."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.common import checks
from jax_paged_attn.common.encoder_spec import EncoderSpec
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.nn.attention import PagedAttention
from jax_paged_attn.nn.head import vocabulary_logits
from jax_paged_attn.nn.linear import matmul_precision, projection

_STRIDE = 2  # Frames of the spectrogram for each of the encoder's positions.
_gelu = functools.partial(jax.nn.gelu, approximate=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StackConfig:
    """The sizes of the encoder, or of the decoder."""

    num_layers: int
    num_heads: int
    intermediate_size: int
    num_positions: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class WhisperConfig:
    vocab_size: int
    hidden_size: int
    num_mel_bins: int
    encoder: StackConfig
    decoder: StackConfig

    @property
    def max_position_embeddings(self) -> int:
        return self.decoder.num_positions


@dataclasses.dataclass(frozen=True)
class _Parts:
    """Makes the modules that both halves are built from."""

    width: int
    dtype: DTypeLike
    implementation: Implementation
    rngs: nnx.Rngs

    @property
    def _shared(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "param_dtype": self.dtype, "rngs": self.rngs}

    def attention(self, heads: int, *, is_causal: bool) -> PagedAttention:
        options: Any = {"use_bias": True, "rope_base": None, "implementation": self.implementation}
        return PagedAttention(
            self.width, num_heads=heads, is_causal=is_causal, **options, **self._shared
        )

    def conv(self, inputs: int, stride: int) -> nnx.Conv:
        precision = matmul_precision(self.dtype)
        return nnx.Conv(
            inputs, self.width, 3, stride, padding=1, precision=precision, **self._shared
        )

    def linear(self, inputs: int, outputs: int) -> nnx.Linear:
        return projection(inputs, outputs, True, self.dtype, self.dtype, self.rngs)

    def norm(self) -> nnx.LayerNorm:
        return nnx.LayerNorm(self.width, epsilon=1e-5, use_fast_variance=False, **self._shared)

    def table(self, rows: int) -> nnx.Embed:
        return nnx.Embed(rows, self.width, **self._shared)


class _Block(nnx.Module):
    def __init__(self, parts: _Parts, sizes: StackConfig, *, is_decoder: bool) -> None:
        self.attention_norm = parts.norm()
        self.attention = parts.attention(sizes.num_heads, is_causal=is_decoder)
        if is_decoder:
            self.cross_norm = parts.norm()
            self.cross = parts.attention(sizes.num_heads, is_causal=False)
        self.mlp_norm = parts.norm()
        self.up = parts.linear(parts.width, sizes.intermediate_size)
        self.down = parts.linear(sizes.intermediate_size, parts.width)

    def __call__(self, x: jax.Array, cache: Any, batch: Batch, *encoded: Any) -> Any:
        """In the decoder, `encoded` is the encoder's K and V, and the batch that finds them."""
        attended, cache = self.attention(self.attention_norm(x), cache, batch)
        x += attended
        if encoded:
            x += self.cross.attend(self.cross_norm(x), *encoded)
        return x + self.down(_gelu(self.up(self.mlp_norm(x)))), cache


class _Stack(nnx.Module):
    def __init__(self, parts: _Parts, sizes: StackConfig, *, is_decoder: bool) -> None:
        self.positions = parts.table(sizes.num_positions)
        self.layers = nnx.List(
            _Block(parts, sizes, is_decoder=is_decoder) for _ in range(sizes.num_layers)
        )
        self.norm = parts.norm()


class Whisper(nnx.Module):
    """Speech to text, as an `EncoderDecoderModel`. `load_whisper` makes one."""

    @standard_modes()
    def __init__(
        self,
        config: WhisperConfig,
        *,
        dtype: DTypeLike,
        implementation: Implementation,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.dtype = config, dtype
        parts = _Parts(config.hidden_size, dtype, implementation, rngs)
        self.conv1 = parts.conv(config.num_mel_bins, 1)
        self.conv2 = parts.conv(config.hidden_size, _STRIDE)
        self.encoder = _Stack(parts, config.encoder, is_decoder=False)
        self.embed = parts.table(config.vocab_size)
        self.decoder = _Stack(parts, config.decoder, is_decoder=True)

    @property
    def encoder_spec(self) -> EncoderSpec:
        """A log-mel spectrogram of exactly 30 seconds, as `WhisperFeatureExtractor` pads it."""
        frames = _STRIDE * self.config.encoder.num_positions
        shape = self.config.num_mel_bins, frames
        return EncoderSpec(shape=shape, min_length=frames, stride=_STRIDE)

    def init_caches(self, **options: Any) -> list[KVCache]:
        """For the decoder's own K and V. The options are `PagedAttention.init_cache`'s."""
        return [layer.attention.init_cache(**options) for layer in self.decoder.layers]

    def init_encoder_caches(self, **options: Any) -> list[KVCache]:
        """For the K and V that each of the decoder's layers makes of the encoder's output."""
        return [layer.cross.init_cache(**options) for layer in self.decoder.layers]

    @standard_modes()
    def encode(
        self, inputs: Float[Array, "B mels frames"], caches: Sequence[KVCache] | None, batch: Batch
    ) -> list[Any]:
        """Writes the clips' K and V, or with `caches=None` returns them packed.

        `batch` is from `Batch.from_padded`, with a column for each of the encoder's positions.
        """
        checks.instance("batch", batch, Batch)
        mel = self.encoder_spec._array("inputs", inputs, batched=True)
        x = batch.pack(_gelu(self.conv2(_gelu(self.conv1(jnp.swapaxes(mel, 1, 2))))))
        x += self.encoder.positions(batch.positions)
        for layer in self.encoder.layers:
            x, _ = layer(x, None, batch)
        x, each = self.encoder.norm(x), self._by_layer("caches", caches)
        return [layer.cross.write(x, cache, batch) for layer, cache in each]

    @standard_modes()
    def __call__(
        self,
        token_ids: Int[Array, " T"],
        caches: Sequence[KVCache] | None,
        batch: Batch,
        *,
        encoder_caches: Sequence[Any],
        encoder_batch: Batch,
    ) -> tuple[Float[Array, "T hidden"], list[KVCache] | None]:
        """The decoder. With `caches=None` and packed K and V from `encode`, it has gradients."""
        ids = self._checked_ids(token_ids, batch)
        x, written = self.embed(ids) + self.decoder.positions(batch.positions), []
        crossed = self._by_layer("encoder_caches", encoder_caches)
        for (layer, cache), (_, kv) in zip(self._by_layer("caches", caches), crossed, strict=True):
            x, cache = layer(x, cache, batch, kv, encoder_batch)
            written.append(cache)
        return self.decoder.norm(x), None if caches is None else written

    @standard_modes()
    def logits(self, hidden: Float[Array, "*B hidden"]) -> Float[Array, "*B vocab"]:
        """In float32."""
        return vocabulary_logits("embed", self.embed, hidden, self.dtype, tied=True)

    def _checked_ids(self, token_ids: Any, batch: Batch) -> jax.Array:
        checks.instance("batch", batch, Batch)
        ids = checks.int_array("token_ids", token_ids, 1)
        if len(ids) != batch.max_tokens:
            raise ValueError(f"token_ids has {len(ids)} rows, but the batch has {batch.max_tokens}")
        if checks.is_concrete(ids, batch):
            real, most = np.asarray(batch.token_mask), self.config.max_position_embeddings
            checks.below("token_ids", ids[real], self.config.vocab_size, "the model's tokens")
            checks.below("batch.positions", np.asarray(batch.positions), most, "the decoder's")
        return jnp.where(batch.token_mask, ids, 0)

    def _by_layer(self, name: str, caches: Any) -> list[tuple[_Block, Any]]:
        layers = self.decoder.layers
        each = [None] * len(layers) if caches is None else caches
        if not isinstance(each, Sequence) or len(each) != len(layers):
            raise TypeError(f"{name} must be a list with an entry for each of {len(layers)} layers")
        return list(zip(layers, each, strict=True))
