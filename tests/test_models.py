"""The decoder, against transformers' stored logits."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa

pytest.importorskip("transformers", reason="loading checkpoints needs the `models` extra")
from tests import oracle, tiny

STORED = json.loads((Path(__file__).parent / "data/tiny_logits.json").read_text())


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_logits_match_transformers(name, tmp_path):
    model = jpa.models.from_pretrained(
        tiny.save(tmp_path, name, shards=1 + len(name) % 3), jnp.float32
    )
    caches = model.init_caches(num_pages=4, page_size=16)
    batch = jpa.Batch.create([24], [24], [[2, 0]], page_size=16)
    step = jpa.make_step(model)
    logits, written = step(nnx.state(model), np.array(tiny.PROMPT), caches, batch, STORED["rows"])
    np.testing.assert_allclose(logits, STORED["logits"][name], atol=5e-5 + oracle.SLACK.out)
    with pytest.raises(RuntimeError, match="deleted"):
        caches[0].to_pages()
    last, _ = step(nnx.state(model), np.array(tiny.PROMPT), written, batch)
    np.testing.assert_allclose(last[0], STORED["logits"][name][-1], atol=5e-5 + oracle.SLACK.out)
    assert model.sliding_window == (7 if name == "mistral" else None)


def test_the_uncached_decoder_is_the_same_function_and_trains(tmp_path):
    model = jpa.models.from_pretrained(tiny.save(tmp_path, "gemma3"), jnp.float32)
    ids, batch = np.array([9, 8, 7, *tiny.PROMPT, 10**6]), jpa.Batch.unpaged([3, 24], max_tokens=28)

    @nnx.jit
    @functools.partial(nnx.value_and_grad, has_aux=True)
    def loss(model):
        hidden, caches = model(ids, None, batch)
        logits = model.logits(hidden)[3 + np.array(STORED["rows"])]
        return -jax.nn.log_softmax(logits)[:, 0].sum(), (logits, caches)

    (before, (logits, caches)), grads = loss(model)
    np.testing.assert_allclose(logits, STORED["logits"]["gemma3"], atol=5e-5 + oracle.SLACK.out)
    squares = [float((x**2).sum()) for x in jax.tree.leaves(grads)]
    assert caches is None and min(squares) > 0
    rate = 0.01 / sum(squares)  # To first order, this step lowers the loss by 0.01.
    nnx.update(model, jax.tree.map(lambda x, g: x - rate * g, nnx.state(model), grads))
    np.testing.assert_allclose(before - loss(model)[0][0], 0.01, rtol=0.03)


@pytest.mark.slow
def test_verifying_a_draft_tree_equals_decoding_its_accepted_path(tmp_path):
    model = jpa.models.from_pretrained(tiny.save(tmp_path, "llama"), jnp.float32)
    prompt, drafts, parents, path = [5, 9, 2], [11, 12, 13, 14, 15], [-1, 0, 0, 1, 2], [0, 2, 4]
    table, padding = [[2, 0, 1]], {"page_size": 4, "max_tokens": 8}

    @jax.jit
    def run(ids, caches, batch, mask=None):
        hidden, caches = model(jnp.pad(jnp.array(ids), (0, 8 - len(ids))), caches, batch, mask=mask)
        return model.logits(hidden), caches

    plain = [*prompt, *np.take(drafts, path), 20]
    empty = model.init_caches(num_pages=3, page_size=4)
    want, _ = run(plain, empty, jpa.Batch.create([7], [7], table, **padding))

    _, caches = run(prompt, empty, jpa.Batch.create([3], [3], table, **padding))
    mask, batch = jpa.masks.draft_tree(jpa.Batch.create([5], [8], table, **padding), parents)
    assert batch.positions[:5].tolist() == [3, 4, 4, 5, 5]
    verified, caches = run(drafts, caches, batch, mask)
    caches = [jpa.copy_slots(x, batch.slots[np.array(path)], batch.slots[:3]) for x in caches]
    following, _ = run([20], caches, jpa.Batch.create([1], [7], table, **padding))
    np.testing.assert_allclose(
        [*verified[np.array(path)], following[0]], want[3:7], atol=2e-5 + oracle.SLACK.out
    )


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
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "rope_type 'yarn'"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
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
