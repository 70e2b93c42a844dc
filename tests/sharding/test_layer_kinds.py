"""Gemma 4 and Qwen3.5 on a mesh."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa

pytest.importorskip("transformers", reason="loading checkpoints needs the `models` extra")
from tests.models.test_layer_kinds import ATOL, PROMPT, STORED, load
from tests.sharding.worker import AUTO, EXPLICIT, make_mesh, on_eight_devices
from tests.support import tiny_mixed


@pytest.mark.parametrize(("devices", "kind"), [(2, AUTO), (4, EXPLICIT)])
@pytest.mark.parametrize("name", tiny_mixed.CONFIGS)
@pytest.mark.exhaustive
@on_eight_devices
def test_a_sharded_model_matches_transformers_and_saves_the_same_tensors(name, devices, kind):
    with tempfile.TemporaryDirectory() as root:
        models = [load(Path(root), name, mesh=x) for x in (None, make_mesh(kind, model=devices))]
        for i, model in enumerate(models):
            jpa.models.save_pretrained(model, f"{root}/{i}")
        assert len({Path(f"{root}/{i}/model.safetensors").read_bytes() for i in (0, 1)}) == 1
    caches = model.init_caches(num_pages=1, page_size=32, num_states=1)
    batch = jpa.Batch.create([24], [24], [[0]], page_size=32)
    both = jax.jit(lambda m, ids, caches: [m.logits(m(ids, x, batch)[0]) for x in (caches, None)])
    for logits in both(model, jnp.array(PROMPT), caches):
        got = np.asarray(logits)[STORED["rows"]]
        np.testing.assert_allclose(got, STORED["logits"][name], atol=ATOL)
