"""Paged KV-cache attention for JAX."""

from jax_paged_attn import backends, diagnostics, linen, masks, models, nn
from jax_paged_attn.allocator import PageAllocator
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache, LatentCache, StateCache
from jax_paged_attn.common.encoder_spec import EncoderSpec
from jax_paged_attn.ops.alibi import alibi_slopes
from jax_paged_attn.ops.attention import merge_attention, paged_attention, shared_prefix_attention
from jax_paged_attn.ops.copies import copy_pages, copy_slots
from jax_paged_attn.ops.indexer import lightning_index
from jax_paged_attn.ops.kv import read_kv, write_kv
from jax_paged_attn.ops.latent import mla_attention, read_latent, write_latent
from jax_paged_attn.ops.quantize import calibrate_scale
from jax_paged_attn.ops.ragged import attention_weights, ragged_attention
from jax_paged_attn.ops.rope import apply_rope
from jax_paged_attn.serving.async_llm import AsyncLLM
from jax_paged_attn.serving.engine import Engine
from jax_paged_attn.serving.llm import LLM
from jax_paged_attn.serving.model import EncoderDecoderModel, Model
from jax_paged_attn.serving.request import Prompt, RequestOutput, SamplingParams, Score
from jax_paged_attn.serving.rollout import Rollout, rollout
from jax_paged_attn.serving.sample import sample
from jax_paged_attn.serving.sampling import Draws
from jax_paged_attn.serving.stats import EngineStats
from jax_paged_attn.serving.step import make_step
from jax_paged_attn.transform.attention import dot_product_attention
from jax_paged_attn.transform.model import paged
from pallas_kernels.variant import At

__all__ = [
    "LLM",
    "AsyncLLM",
    "At",
    "Batch",
    "Draws",
    "EncoderDecoderModel",
    "EncoderSpec",
    "Engine",
    "EngineStats",
    "KVCache",
    "LatentCache",
    "Model",
    "PageAllocator",
    "Prompt",
    "RequestOutput",
    "Rollout",
    "SamplingParams",
    "Score",
    "StateCache",
    "alibi_slopes",
    "apply_rope",
    "attention_weights",
    "backends",
    "calibrate_scale",
    "copy_pages",
    "copy_slots",
    "diagnostics",
    "dot_product_attention",
    "lightning_index",
    "linen",
    "make_step",
    "masks",
    "merge_attention",
    "mla_attention",
    "models",
    "nn",
    "paged",
    "paged_attention",
    "ragged_attention",
    "read_kv",
    "read_latent",
    "rollout",
    "sample",
    "shared_prefix_attention",
    "write_kv",
    "write_latent",
]
