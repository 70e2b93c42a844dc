"""The layer and the decoder, against NumPy and against transformers' stored logits."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests import oracle

pytest.importorskip("transformers", reason="loading checkpoints needs the `models` extra")
from tests import tiny

STORED = json.loads((Path(__file__).parent / "data/tiny_logits.json").read_text())


def test_the_layer_in_chunks_equals_its_definition():
    layer = jpa.nn.PagedAttention(
        24, num_heads=6, num_kv_heads=2, v_head_dim=5, rope_base=None, scale=0.7, rngs=nnx.Rngs(0)
    )
    x = np.random.default_rng(0).normal(size=(9, 24)).astype(np.float32)
    cache, outs = layer.init_cache(num_pages=4, page_size=4), []
    for start, stop in (0, 5), (5, 8), (8, 9):
        batch = jpa.Batch.create([stop - start], [stop], [[3, 0, 2]], page_size=4)
        out, cache = layer(x[start:stop], cache, batch)
        outs.append(out)
    q, k, v = np.split(x @ np.asarray(layer.qkv.kernel[...], np.float64), [24, 32], axis=1)
    heads, *_ = oracle.attend(q.reshape(9, 6, 4), k.reshape(9, 2, 4), v.reshape(9, 2, 5), scale=0.7)
    want = heads.reshape(9, 30) @ np.asarray(layer.out.kernel[...])
    np.testing.assert_allclose(np.concatenate(outs), want, atol=1e-5)


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_logits_match_transformers(name, tmp_path):
    model = jpa.models.from_pretrained(
        tiny.save(tmp_path, name, shards=1 + len(name) % 3), jnp.float32
    )
    caches = model.init_caches(num_pages=4, page_size=16)
    batch = jpa.Batch.create([24], [24], [[2, 0]], page_size=16)
    step = jpa.make_step(model)
    logits, written = step(nnx.state(model), np.array(tiny.PROMPT), caches, batch, STORED["rows"])
    np.testing.assert_allclose(logits, STORED["logits"][name], atol=5e-5)
    with pytest.raises(RuntimeError, match="deleted"):
        caches[0].to_pages()
    last, _ = step(nnx.state(model), np.array(tiny.PROMPT), written, batch)
    np.testing.assert_allclose(last[0], STORED["logits"][name][-1], atol=5e-5)


@pytest.mark.parametrize(
    ("name", "overrides", "named"),
    [
        ("llama", {"model_type": "gemma"}, "model_type 'gemma'"),
        ("llama", {"model_type": "homemade"}, "model_type 'homemade'"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("llama", {"sliding_window": 8}, "sliding_window=8"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_type 'linear'"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "rope_type 'yarn'"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding_window=8"),
        ("llama", {"mlp_bias": False}, "down_proj.bias"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(name, overrides, named, tmp_path):
    with pytest.raises(NotImplementedError, match=named):
        jpa.models.from_pretrained(tiny.save(tmp_path, name, **overrides))


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("llama", {"edit": lambda t: t.pop("model.norm.weight")}, "lacks 1 tensors.*model.norm"),
        ("llama", {"intermediate_size": 40}, "config implies shape.*mlp"),
        (
            "llama",
            {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8},
            "config implies",
        ),
        ("llama", {"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_weights_that_contradict_the_config_are_refused(name, options, named, tmp_path):
    with pytest.raises(ValueError, match=named):
        jpa.models.from_pretrained(tiny.save(tmp_path, name, **options))


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a folder"):
        jpa.models.from_pretrained(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        jpa.models.from_pretrained(tmp_path)
    shard = tiny.save(tmp_path, "llama", shards=2) / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model-1\.safetensors is damaged"):
        jpa.models.from_pretrained(tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=r"model-1\.safetensors"):
        jpa.models.from_pretrained(tmp_path)


def test_pallas_kernels_get_bfloat16_by_default(tmp_path):
    backend = jpa.backends.MosaicTPU(interpret=True)
    model = jpa.models.from_pretrained(tiny.save(tmp_path, "qwen3"), implementation=backend)
    assert model.init_caches(num_pages=1, page_size=16)[0].dtype == jnp.bfloat16
    assert all(layer.attention.implementation == backend for layer in model.layers)
