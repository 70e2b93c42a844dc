"""The decoder, against transformers' stored logits."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests import DATA

pytest.importorskip("transformers", reason="loading checkpoints needs the `models` extra")
from tests.support import oracle, tiny

STORED = json.loads((DATA / "tiny_logits.json").read_text())


@pytest.mark.parametrize("name", tiny.CONFIGS)
@pytest.mark.cases(slow="llama|qwen|mistral", every_jax="gemma3")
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


@pytest.mark.slow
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
        ("gemma3", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "rope_type 'yarn'"),
        ("gemma3", {"hidden_activation": "relu"}, "hidden_activation='relu'"),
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


SIZES = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_layers": 2}
SIZES |= {"num_heads": 2, "num_kv_heads": 1, "head_dim": 4}


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("vocab_size", [0, 9.0, "9", True, None, 2**31]),
        ("num_layers", [0, -1, 10**9]),
        ("num_kv_heads", [3]),
        ("max_position_embeddings", [0, 1e4]),
        ("norm_epsilon", [-1e-5, np.nan, None, "1e-5"]),
        ("rope_base", [0, [1e4]]),
        ("rope_frequencies", [(), (1.0,), {1.0, 0.1}, {0: 1.0, 1: 0.1}, "12", (1.0, np.inf)]),
        ("window_rope_frequencies", [(1.0,), b"12"]),
        ("sliding_windows", [4, (4,), (4, 0), (4, 2.5), {4, 5}, {1: 4, 2: 4}, b"45", "45"]),
        ("tie_embeddings", ["false", [False], 2]),
        ("activation", ["relu", ["silu"]]),
        ("attention_scale", [0, np.inf]),
        ("embed_scale", [np.nan]),
        ("final_soft_cap", [0, -3.0]),
    ],
)
def test_a_bad_config_is_refused_by_its_field(field, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=field):
            jpa.models.DecoderConfig(**SIZES | {field: value})


def test_a_config_holds_its_own_copy_of_lists_and_arrays():
    windows, speeds = [4, None], np.array([1.0, 0.1])
    config = jpa.models.DecoderConfig(**SIZES, sliding_windows=windows, rope_frequencies=speeds)
    windows[0] = speeds[0] = 7
    assert config in {
        jpa.models.DecoderConfig(**SIZES, sliding_windows=(4, None), rope_frequencies=(1.0, 0.1))
    }


@pytest.mark.parametrize(("name", "table"), [("llama", "unembed"), ("qwen3", "embed")])
def test_a_lora_around_the_heads_table_takes_effect(name, table, tmp_path):
    model = jpa.models.from_pretrained(tiny.save(tmp_path, name), jnp.float32)
    base, draw = getattr(model, table), np.random.default_rng(0).normal
    a, b, hidden = (np.float32(draw(size=shape)) for shape in [(32, 2), (2, 50), (3, 32)])
    given = {"a_initializer": lambda *_: a, "b_initializer": lambda *_: b}
    model.unembed = nnx.LoRA(32, 2, 50, base_module=base, **given, rngs=nnx.Rngs(0))
    want = hidden @ (np.asarray(base.embedding[...]).T + a @ b)
    np.testing.assert_allclose(jax.jit(model.logits)(hidden), want, atol=5e-5 + oracle.SLACK.out)


def test_a_decoder_too_large_to_make_is_refused_at_once():
    wide = {"hidden_size": 2**15, "intermediate_size": 2**15}
    for said, sizes in {
        "embed a matrix of 1073741824 by 8": {"vocab_size": 2**30},
        "gate_up a matrix of 8 by 2147483648": {"intermediate_size": 2**30},
        "the model's weights would take": wide | {"num_layers": 4096},
    }.items():
        config = jpa.models.DecoderConfig(**SIZES | sizes)
        with jax.default_device(jax.devices("cpu")[0]), pytest.raises(ValueError, match=said):
            jpa.models.Decoder(config, rngs=nnx.Rngs(0))


def test_the_decoder_refuses_wrong_containers(tmp_path):
    with pytest.raises(TypeError, match="config must be a DecoderConfig, got dict"):
        jpa.models.Decoder(SIZES, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match=r"rngs must be an nnx\.Rngs.*got int"):
        jpa.models.Decoder(jpa.models.DecoderConfig(**SIZES), rngs=0)
    model = jpa.models.from_pretrained(tiny.save(tmp_path, "llama"))
    caches = model.init_caches(num_pages=1, page_size=4)
    batch = jpa.Batch.create([2], [2], [[0]], page_size=4)
    for said, arguments in {
        "token_ids must hold integers": ({1: 2, 3: 4}, caches, batch),
        "caches must be the list from init_caches, got KVCache": ([1, 2], caches[0], batch),
        "caches must be the list from init_caches, got dict": ([1, 2], {0: caches[0]}, batch),
        r"caches\[1\] must be a KVCache, got NoneType": ([1, 2], [caches[0], None], batch),
        "batch must be a Batch, got list": ([1, 2], batch, caches),
    }.items():
        with pytest.raises(TypeError, match=said):
            model(*arguments)
    with pytest.raises(TypeError, match="hidden must be an array, got tuple"):
        model.logits((np.ones((2, 32)), caches))
    with pytest.raises(ValueError, match=r"hidden must have shape .*hidden_size=32.*\[2, 1\]"):
        model.logits(np.ones((2, 1)))


@pytest.mark.parametrize("name", [pytest.param("llama", marks=pytest.mark.exhaustive), "gemma3"])
@pytest.mark.slow
@pytest.mark.every_jax
def test_jax_modes_change_nothing(name, tmp_path):
    tiny.save(tmp_path, name)

    def run():
        model = jpa.models.from_pretrained(tmp_path, jnp.bfloat16, "reference")
        caches = model.init_caches(num_pages=1, page_size=4)
        batch = jpa.Batch.create([3], [3], [[0]], page_size=4)
        extra = {"embeds": np.ones((3, 32), np.float32), "embed_mask": np.arange(3) == 1}

        def logits(model, ids, caches, extra):
            return model.logits(model(ids, caches, batch, **extra)[0])

        return np.asarray(jax.jit(logits)(model, np.arange(3), caches, extra))

    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        strict = run()
    np.testing.assert_array_equal(strict, run(), strict=True)
