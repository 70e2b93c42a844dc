"""Checkpoints, as the usual tools leave them, load as in transformers or say what to do."""

import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests import DATA

pytest.importorskip("transformers", reason="loading checkpoints needs the `models` extra")
from jax_paged_attn.models.checkpoint import abstract_model, read_config
from jax_paged_attn.models.tokenizer import load_tokenizer, read_eos_token_ids
from tests.support import oracle, tiny

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LAST = json.loads((DATA / "tiny_logits.json").read_text())["last_logits"]
EMBED, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
COMMON_VARIANTS = "qwen2-yarn", "qwen3-tuned-yarn"


def load(folder, dtype=jnp.float32, **options):
    return jpa.models.from_pretrained(folder, dtype, "reference", **options)


def assert_last_logits(model, name):
    def last(model):
        hidden, _ = model(np.array(tiny.PROMPT), None, jpa.Batch.unpaged([len(tiny.PROMPT)]))
        return model.logits(hidden[-1])

    np.testing.assert_allclose(jax.jit(last)(model), LAST[name], atol=5e-5 + oracle.SLACK.out)


def assert_same(got, want):
    assert got.config == want.config
    jax.tree.map(np.testing.assert_array_equal, nnx.state(got), nnx.state(want))


def refused(kind, pattern, call, *args, **options):
    with pytest.raises(kind, match=pattern) as caught:
        call(*args, **options)
    assert "\n" not in str(caught.value)


def renaming(pattern, replacement):
    def edit(tensors):
        for name in list(tensors):
            tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)

    return edit


def adding(name):
    return lambda tensors: tensors.update({name: np.ones((1, 32), np.float32)})


def trained(tensors):
    tensors[NORM] = tensors[NORM] + 1


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    """Its embeddings are tied, and test_models.py compares its logits with transformers'."""
    return load(tiny.save(tmp_path_factory.mktemp("qwen3"), "qwen3"))


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(variant, marks=[] if variant in COMMON_VARIANTS else [pytest.mark.exhaustive])
        for variant in tiny.VARIANTS
    ],
)
def test_scaled_rope_matches_transformers(variant, tmp_path):
    name, overrides = tiny.VARIANTS[variant]
    assert_last_logits(load(tiny.save(tmp_path, name, **overrides)), variant)


def test_the_text_tower_of_a_multimodal_gemma_matches_transformers(tmp_path):
    model = load(tiny.save_multimodal(tmp_path))
    assert_last_logits(model, "multimodal")
    assert model.config.max_position_embeddings == 131072
    assert_same(load(tiny.save_multimodal(tmp_path, "in-memory")), model)
    with pytest.warns(UserWarning, match="final_logit_softcapping=1.0 is not applied"):
        capped = read_config(tiny.save_multimodal(tmp_path, final_logit_softcapping=1.0))
    assert capped == model.config


@pytest.mark.exhaustive
def test_a_multimodal_gemma_may_have_a_head_of_its_own(tmp_path):
    model = load(tiny.save_multimodal(tmp_path, tied=False))
    assert_last_logits(model, "multimodal-untied")
    assert_same(load(tiny.save_multimodal(tmp_path, "in-memory", tied=False)), model)


def test_a_quantised_multimodal_gemma_is_refused(tmp_path):
    path = tiny.save_multimodal(tmp_path) / "config.json"
    quantised = {"quantization_config": {"quant_method": "awq"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | quantised))
    refused(NotImplementedError, "quantization_config", read_config, tmp_path)


SAVED_BY = {
    "save_model, which keeps the head": renaming(EMBED, HEAD),
    "save_file, with both tied tensors": lambda t: t.update({HEAD: t[EMBED].copy()}),
    "a model without its head": renaming(r"^model\.", ""),
    "FSDP": renaming(r"^|(?<=\d\.)", "_fsdp_wrapped_module."),
    "activation checkpointing": renaming(r"(?<=\d\.)", "_checkpoint_wrapped_module."),
    "DDP and torch.compile": renaming("^", "_orig_mod.module."),
    "TRL's value-head wrapper": renaming("^", "pretrained_model."),
    "TRL's PPO": renaming("^", "policy."),
    "PEFT, once merged": renaming("^", "base_model.model."),
    "an old transformers": adding("model.layers.0.self_attn.rotary_emb.inv_freq"),
    "float64": lambda t: t.update({name: x.astype(np.float64) for name, x in t.items()}),
}


@pytest.mark.parametrize("tool", SAVED_BY)
def test_tensors_are_found_however_they_were_saved(tool, qwen3, tmp_path):
    assert_same(load(tiny.save(tmp_path, "qwen3", edit=SAVED_BY[tool])), qwen3)


@pytest.mark.parametrize("head", ["v_head.summary.weight", "score.weight"])
def test_a_value_head_is_left_out_with_a_warning(head, qwen3, tmp_path):
    with pytest.warns(UserWarning, match=f"left out 1 tensors.*{head}") as caught:
        assert_same(load(tiny.save(tmp_path, "qwen3", edit=adding(head))), qwen3)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "overrides",
    [
        {"architectures": ["FSDPQwen3ForCausalLM"]},
        {"architectures": ["AutoModelForCausalLMWithValueHead"]},
        {"architectures": ["Qwen3Model"]},
        {"architectures": []},
        {"hidden_activation": "relu"},  # Only Gemma reads this.
    ],
)
def test_what_transformers_does_not_read_changes_nothing(overrides, qwen3, tmp_path):
    assert read_config(tiny.save(tmp_path, "qwen3", **overrides)) == qwen3.config


def test_remote_code_beside_a_known_model_type_is_not_run(qwen3, tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit")
    tiny.save(tmp_path, "qwen3", auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"})
    with pytest.warns(UserWarning, match="auto_map is not run"):
        assert_same(load(tmp_path), qwen3)


def test_the_index_of_an_earlier_save_is_passed_over(qwen3, tmp_path):
    tiny.save(tmp_path, "qwen3", shards=2, edit=trained)
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    assert_same(load(tiny.save(tmp_path, "qwen3")), qwen3)


def test_a_whole_file_beside_shards_must_agree_with_them(qwen3, tmp_path):
    tiny.save(tmp_path, "qwen3", shards=2)
    assert_same(load(tiny.save(tmp_path, "qwen3")), qwen3)
    tiny.save(tmp_path, "qwen3", edit=trained)
    both = rf"model\.safetensors and model-1\.safetensors disagree on {NORM}"
    refused(ValueError, both, load, tmp_path)


def test_two_shards_with_one_tensor_must_agree(tmp_path):
    first = {}
    tiny.save(tmp_path, "qwen3", shards=2, edit=first.update)
    trained(first)
    tiny.save_file(first, tmp_path / "model-0.safetensors")
    refused(ValueError, r"model-0\.safetensors and model-1\.safetensors disagree", load, tmp_path)


def test_copies_are_compared_to_their_last_row(tmp_path):
    embed = np.zeros((2500, 32), np.float32)
    head = embed.copy()
    head[-1, -1] = 1
    tiny.save(
        tmp_path, "qwen3", edit=lambda t: t.update({EMBED: embed, HEAD: head}), vocab_size=2500
    )
    refused(ValueError, f"{HEAD} differs from {EMBED}.*set it to false", load, tmp_path)


def test_the_config_may_name_the_weights(qwen3, tmp_path):
    tiny.save(tmp_path, "qwen3")
    (tmp_path / "model.safetensors").rename(tmp_path / "final.safetensors")
    tiny.save(tmp_path, "qwen3", edit=trained, transformers_weights="final.safetensors")
    assert_same(load(tmp_path), qwen3)


def as_dtype(dtype):
    return lambda tensors: tensors.update({NORM: tensors[NORM].astype(dtype)})


@pytest.mark.parametrize(
    ("edit", "kind", "said"),
    [
        (lambda t: t.update({"norm.weight": -t[NORM]}), ValueError, f"both {NORM} and norm.weight"),
        (renaming("^", "actor."), ValueError, "lacks 24 tensors.*such as actor.model"),
        (adding("model.layers.2.mlp.up_proj.weight"), NotImplementedError, "no use for.*layers.2"),
        (adding("lm_head.bias"), NotImplementedError, "no use for.*lm_head.bias"),
        (renaming("q_proj", "q_proj.base_layer"), NotImplementedError, "merge_and_unload"),
        (as_dtype(np.int8), TypeError, f"{NORM} must hold floats.*int8"),
        (as_dtype(jnp.float8_e4m3fn), NotImplementedError, f"{NORM} is F8_E4M3"),
    ],
)
def test_tensors_that_could_change_the_logits_are_refused(edit, kind, said, tmp_path):
    refused(kind, said, load, tiny.save(tmp_path, "qwen3", edit=edit))


@pytest.mark.parametrize(
    ("file", "advice"),
    [
        ("pytorch_model.bin", "but pytorch_model.bin: .*save_pretrained"),
        ("pytorch_model-00001-of-00002.bin", "00002.bin: .*save_pretrained"),
        ("pytorch_model_fsdp_0/__0_0.distcp", "accelerate merge-weights"),
        ("model-00001-of-00002.safetensors", "restore the model.safetensors.index.json"),
        ("best.safetensors", "but best.safetensors: .*rename it model.safetensors"),
        ("model.gguf", "converted from"),
        ("README.md", "has no model.safetensors. If the model is in pytorch_model.bin"),
    ],
)
def test_weights_in_another_format_get_one_line_of_advice(file, advice, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tiny.save(tmp_path, "qwen3") / "model.safetensors").rename(tmp_path / file)
    refused(FileNotFoundError, advice, load, tmp_path)


def test_an_adapter_is_refused_alone_and_beside_weights(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    refused(NotImplementedError, "PEFT adapter.*merge_and_unload.*new folder$", load, tmp_path)
    refused(NotImplementedError, "remove adapter_config.json", load, tiny.save(tmp_path, "qwen3"))


@pytest.mark.parametrize(
    ("file", "text", "said"),
    [
        ("config.json", "[]", "config.json must hold a JSON object"),
        ("config.json", '{"model_type": "llama", "vocab_size": "many"}', "vocab_size"),
        ("config.json", '{"model_type": "llama", "rope_scaling": {"type": "linear"}}', "factor"),
        ("model.safetensors.index.json", "{}", "index.json has no weight_map"),
        ("model.safetensors.index.json", '{"weight_map": {"a": 1}}', "has no weight_map"),
        ("model.safetensors", "version 1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
    ],
)
def test_a_file_with_the_wrong_content_is_named(file, text, said, tmp_path):
    (tiny.save(tmp_path, "qwen3") / file).write_text(text)
    refused((ValueError, TypeError), said, load, tmp_path)


def test_a_tokenizer_that_cannot_be_read_gets_one_line_of_advice(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.utils.is_sentencepiece_available", lambda: False)
    refused(FileNotFoundError, "no tokenizer.json", load_tokenizer, tiny.save(tmp_path, "llama"))
    (tmp_path / "tokenizer.model").touch()
    refused(ImportError, "tokenizer.model.*pip install sentencepiece", load_tokenizer, tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    refused(ValueError, "cannot make a tokenizer of .*tokenizer.json", load_tokenizer, tmp_path)


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """huggingface_hub, offline, with a cache that holds two revisions of owner/tiny."""
    from huggingface_hub import constants
    from tokenizers import Tokenizer, models

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repo = tmp_path / "models--owner--tiny"
    (repo / "refs").mkdir(parents=True)
    for eos, (ref, family) in enumerate({"main": "llama", "v1": "qwen3"}.items()):
        snapshot = repo / "snapshots" / (str(eos) * 40)
        snapshot.mkdir(parents=True)
        (repo / "refs" / ref).write_text(snapshot.name)
        tiny.save(snapshot, family, shards=2, eos_token_id=eos)
        Tokenizer(models.WordLevel({ref: 0}, ref)).save(str(snapshot / "tokenizer.json"))
        (snapshot / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')


def test_revision_chooses_the_config_the_weights_and_the_tokenizer(hub_cache, qwen3):
    assert_same(load("owner/tiny", revision="v1"), qwen3)
    assert read_config("owner/tiny", revision="1" * 40) == qwen3.config != read_config("owner/tiny")
    tokenizer = load_tokenizer("owner/tiny", revision="v1")
    assert "v1" in tokenizer.get_vocab() and "main" not in tokenizer.get_vocab()
    tokenizer.eos_token = None
    assert read_eos_token_ids("owner/tiny", tokenizer, revision="v1") == [1]
    refused(OSError, "did not give its revision 'v2'", load, "owner/tiny", revision="v2")


def test_a_name_or_revision_that_cannot_be_meant_is_refused(hub_cache, tmp_path):
    folder = tiny.save(tmp_path, "qwen3")
    refused(ValueError, "revision='v1' is for a name on the .*Hub", load, folder, revision="v1")
    refused(TypeError, "revision must be .* a string, got 3", load, "owner/tiny", revision=3)
    refused(TypeError, "name_or_folder must be a string or a path, got list", load, [folder])
    refused(ValueError, "name_or_folder is empty", load, "")
    refused(ValueError, "'runs/a/last' is not a folder", load, "runs/a/last")
    refused(FileNotFoundError, "the folder that holds it", load, folder / "model.safetensors")


def scaling(kind, **settings):
    return {"rope_scaling": {"rope_type": kind, "factor": 4.0, **settings}}


@pytest.mark.parametrize(
    ("name", "overrides", "limit"),
    [
        ("llama", {}, 16),
        ("llama", scaling("linear"), 64),
        ("qwen3", scaling("yarn"), 64),
        ("qwen3", scaling("yarn", original_max_position_embeddings=12), 48),
        ("qwen3", scaling("yarn", original_max_position_embeddings=4), 16),
        ("llama3", {}, 16),  # These two count their positions after scaling.
        ("gemma3", {}, 16),
    ],
)
def test_scaled_rope_scales_the_limit(name, overrides, limit, tmp_path):
    config = read_config(tiny.save(tmp_path, name, max_position_embeddings=16, **overrides))
    assert config.max_position_embeddings == limit


def test_the_engine_takes_the_scaled_limit(tmp_path):
    model = load(tiny.save(tmp_path, "llama", max_position_embeddings=16, **scaling("linear")))
    engine = jpa.Engine(model, num_pages=8, max_num_seqs=1, max_model_len=64)
    engine.add_request([1] * 60, jpa.SamplingParams(max_tokens=4))
    with pytest.raises(ValueError, match=r"65.*64"):
        jpa.Engine(model, num_pages=8, max_num_seqs=1, max_model_len=65)


def norms(model):
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.RMSNorm)]


def test_gemmas_norms_keep_small_weights_in_bfloat16(tmp_path):
    def edit(tensors):
        for name in filter(lambda name: "norm" in name, tensors):
            tensors[name] = np.full(tensors[name].shape, 7 / 2048, jnp.bfloat16)

    model = load(tiny.save(tmp_path, "gemma3", edit=edit), jnp.bfloat16)
    assert len(norms(model)) == 3 * 6 + 1
    for norm in norms(model):
        x = np.linspace(1, 2, norm.num_features).astype(jnp.bfloat16)
        unit = np.float32(x) / np.sqrt(np.mean(np.float32(x) ** 2) + np.float32(1e-3))
        want = (unit * np.float32(1 + 7 / 2048)).astype(jnp.bfloat16)
        assert (want != unit.astype(jnp.bfloat16)).any()
        np.testing.assert_array_equal(norm(x), want, strict=True)
    shapes = nnx.state(abstract_model(tmp_path, jnp.bfloat16))
    assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype, shapes, nnx.state(model)))


def test_the_parameter_tree_is_a_stored_format(tmp_path):
    model = abstract_model(tiny.save(tmp_path, "gemma3", tie_word_embeddings=False))
    shapes = {
        ".".join(map(str, path)).removeprefix("layers.0."): x.shape
        for path, x in nnx.to_flat_state(nnx.state(model))
        if path[1] not in (1, 2)
    }
    assert shapes == {
        **dict.fromkeys(["embed.embedding", "unembed.embedding"], (50, 32)),
        **dict.fromkeys(["norm.scale", "attention_norm.scale", "mlp_norm.scale"], (32,)),
        **dict.fromkeys(["attention_out_norm.scale", "mlp_out_norm.scale"], (32,)),
        **dict.fromkeys(["attention.q_norm.scale", "attention.k_norm.scale"], (16,)),
        "attention.qkv.kernel": (32, 128),
        "attention.out.kernel": (64, 32),
        "gate_up.kernel": (32, 96),
        "down.kernel": (48, 32),
    }


def test_a_tree_whose_norms_are_bfloat16_factors_means_what_it_did(tmp_path):
    model = load(tiny.save(tmp_path, "gemma3"), jnp.bfloat16)
    stored = jax.tree.map(lambda x: np.asarray(x).astype(jnp.bfloat16), nnx.state(model))
    config = dataclasses.replace(model.config, float32_norms=False)
    narrow = nnx.eval_shape(lambda: jpa.models.Decoder(config, rngs=nnx.Rngs(0)))
    assert {x.dtype.name for x in jax.tree.leaves(nnx.state(narrow))} == {"bfloat16"}
    nnx.update(model, stored)
    nnx.update(narrow, stored)
    for new, old in zip(norms(model), norms(narrow), strict=True):
        x = np.linspace(-1, 2, new.num_features).astype(jnp.bfloat16)
        np.testing.assert_array_equal(new(x), old(x), strict=True)


def test_float16_does_not_overflow_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="Gemma 3's activations can overflow float16"):
        load(tiny.save(tmp_path, "gemma3"), jnp.float16)
    tiny.save(tmp_path, "qwen3", edit=lambda t: t.update({NORM: np.full(32, 2**17, jnp.bfloat16)}))
    refused(ValueError, f"{NORM} holds 131072.*overflows float16", load, tmp_path, jnp.float16)
