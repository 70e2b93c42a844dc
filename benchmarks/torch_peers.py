"""torch's attention functions, on contiguous K and V. Making those is not timed."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.attention import flex_attention
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.data import Data
from benchmarks.timing import Runnable

# From q, k and v as [seqs, heads, length, dim], and the kv_lens.
Prepare = Callable[
    [torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], Callable[[], torch.Tensor]
]


def by_group(prepare: Prepare) -> Callable[[Data], Runnable]:
    def contender(data: Data) -> Runnable:
        calls = []
        for group in data.groups():
            arrays = (x.block_until_ready() for x in (group.q, *group.contiguous()))
            q, k, v = (torch.from_dlpack(x).transpose(1, 2) for x in arrays)
            calls.append(prepare(q, k, v, torch.tensor(group.kv_lens, device=q.device)))

        def to_rows(outs: list[torch.Tensor]) -> np.ndarray:
            return torch.cat([out.transpose(1, 2).flatten() for out in outs]).float().cpu().numpy()

        def wait(_: object) -> None:
            if q.is_cuda:
                torch.cuda.synchronize()

        return Runnable(lambda: [call() for call in calls], to_rows, wait)

    return contender


@by_group
def sdpa(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, kv_lens: torch.Tensor
) -> Callable[[], torch.Tensor]:
    (seqs, _, q_len, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    if q_len > 1:
        how = (
            {"is_causal": True} if q_len == keys else {"attn_mask": causal_lower_right(q_len, keys)}
        )
        return functools.partial(scaled_dot_product_attention, q, k, v, enable_gqa=True, **how)
    # With a KV head's query heads folded into rows, each of SDPA's kernels reads K and V once.
    folded = q.reshape(seqs, kv_heads, -1, dim)
    visible = torch.arange(keys, device=q.device) < kv_lens[:, None, None, None]
    mask = None if visible.all() else visible
    return lambda: scaled_dot_product_attention(folded, k, v, mask).reshape(*q.shape[:3], -1)


@by_group
def flex(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, kv_lens: torch.Tensor
) -> Callable[[], torch.Tensor]:
    seqs, _, q_len, _ = q.shape
    first = kv_lens - q_len
    blocks = flex_attention.create_block_mask(
        lambda seq, _, row, key: key <= first[seq] + row, seqs, None, q_len, k.shape[2], q.device
    )
    # Past its limit on recompilation, torch would quietly run the slow eager form.
    torch._dynamo.config.recompile_limit = 64
    compiled = torch.compile(flex_attention.flex_attention, dynamic=False, fullgraph=True)
    return functools.partial(compiled, q, k, v, block_mask=blocks, enable_gqa=True)


def sdpa_training(padded: list[Any], to_rows: Callable[[list[Any]], np.ndarray]) -> Runnable:
    """Causal SDPA and its gradients, from Q, K, V and dO as `[seqs, length, heads, dim]`."""
    *inputs, d_out = (torch.from_dlpack(x.block_until_ready()).transpose(1, 2) for x in padded)
    q, k, v = (x.requires_grad_() for x in inputs)

    def run() -> list[torch.Tensor]:
        out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return [out.detach(), *torch.autograd.grad(out, (q, k, v), d_out)]

    return Runnable(
        run,
        lambda results: to_rows([x.transpose(1, 2).float().cpu().numpy() for x in results]),
        lambda _: torch.cuda.synchronize() if q.is_cuda else None,
    )
