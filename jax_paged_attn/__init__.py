"""Paged KV-cache attention for JAX."""

from jax_paged_attn import backends, models, nn
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.ops.attention import merge_attention, paged_attention
from jax_paged_attn.ops.kv import copy_pages, read_kv, write_kv
from jax_paged_attn.ops.rope import apply_rope
from jax_paged_attn.serving.engine import Engine
from jax_paged_attn.serving.llm import LLM
from jax_paged_attn.serving.request import Prompt, RequestOutput, SamplingParams
from jax_paged_attn.serving.rollout import Rollout, rollout
from jax_paged_attn.serving.stats import EngineStats
from jax_paged_attn.serving.step import make_step

__all__ = [
    "LLM",
    "Batch",
    "Engine",
    "EngineStats",
    "KVCache",
    "Prompt",
    "RequestOutput",
    "Rollout",
    "SamplingParams",
    "apply_rope",
    "backends",
    "copy_pages",
    "make_step",
    "merge_attention",
    "models",
    "nn",
    "paged_attention",
    "read_kv",
    "rollout",
    "write_kv",
]
