"""Draws the README's picture. Run `python docs/images/draw.py`, with the `plots` extra."""

from pathlib import Path

import matplotlib.pyplot as plt

import jax_paged_attn as jpa

table = [[7, 2, 11], [7, 2, 4], [9]]
batch = jpa.Batch.create(q_lens=[1, 5, 12], kv_lens=[46, 37, 12], page_table=table, page_size=16)

figure, (pages, mask) = plt.subplots(
    2, figsize=(8, 4.8), height_ratios=[3, 4], layout="constrained"
)
jpa.diagnostics.plot_page_table(batch, num_pages=12, ax=pages)
jpa.diagnostics.plot_mask(batch, ax=mask)
pages.set_title("One step: a decode, a prompt that shares its prefix, and a new prompt", loc="left")
mask.set_title("The keys that each query sees", loc="left")
figure.savefig(Path(__file__).with_name("mixed_batch.png"), dpi=100)
