"""`save_pretrained`, against the checkpoints whose logits transformers gave."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa

pytest.importorskip("transformers", reason="checkpoints need the `models` extra")
from safetensors.numpy import load_file

from jax_paged_attn.models import saving
from tests.models.test_training import MASTER, decoder, with_nnx_lora, with_qwix_lora
from tests.nn.test_adapters import NORMAL, close, logits, lora, lora_linear, own_matmul
from tests.support import tiny

CHECKPOINTS = {name: (name, {}) for name in tiny.CONFIGS} | tiny.VARIANTS


def saved(model, folder, **options):
    jpa.models.save_pretrained(model, folder, **options)
    return jpa.models.from_pretrained(folder, jnp.float32, "reference")


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("case", CHECKPOINTS)
@pytest.mark.cases(exhaustive="qwen3$|qwen2$|llama-|tuned|qwen2-yarn", slow="llama$|qwen|mistral")
def test_a_loaded_checkpoint_is_saved_as_it_was(case, tmp_path):
    name, overrides = CHECKPOINTS[case]
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    model = jpa.models.from_pretrained(tiny.save(tmp_path, name, **overrides), jnp.float32)
    folder = tmp_path / "new" / "folder"
    assert saved(model, folder).config == model.config
    want, got = (load_file(path / "model.safetensors") for path in (tmp_path, folder))
    assert got.keys() == want.keys()
    for key in want:  # Gemma's norms have had 1 added and taken away.
        np.testing.assert_allclose(got[key], want[key], 0, 1e-7 * (name == "gemma3"), strict=True)
    assert json.loads((folder / "config.json").read_text())["eos_token_id"] == 2
    assert listing(folder)["generation_config.json"] == b'{"eos_token_id": [2, 7]}'


@pytest.mark.slow
def test_a_multimodal_gemma_is_saved_as_its_text_tower(tmp_path):
    model = jpa.models.from_pretrained(tiny.save_multimodal(tmp_path), jnp.float32)
    assert saved(model, tmp_path / "text").config == model.config


GEMMA = {"post_norms": True, "qk_norm": True, "activation": "gelu", "embed_scale": 4.0}
FAMILIES = {
    "llama": {"qkv_bias": True, "out_bias": True, "mlp_bias": True},
    "mistral": {"sliding_windows": (3, 3)},
    "qwen2": {"qkv_bias": True, "sliding_windows": (None, 3)},
    "qwen3": {"qk_norm": True, "tie_embeddings": True, "rope_base": 50.0},
    "gemma3_text": GEMMA | {"sliding_windows": (3, None), "final_soft_cap": 2.0},
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.cases(exhaustive="llama|mistral|qwen3", slow="qwen2|gemma")
def test_a_new_decoder_is_saved_in_the_family_that_computes_it(family, tmp_path):
    model = decoder(config=FAMILIES[family])
    close(logits(saved(model, tmp_path)), logits(model))
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["model_type"], config["eos_token_id"]) == (family, None)


def with_other_adapters(model):
    """Stacked LoRAs, a LoRALinear, and a LoRA on a tied head, which unties it."""
    layer = model.layers[0]
    layer.down, layer.gate_up = lora(lora(layer.down)[0])[0], lora_linear(layer.gate_up)[0]
    model.unembed = nnx.LoRA(
        16, 2, 32, base_module=model.embed, b_initializer=NORMAL, rngs=nnx.Rngs(2)
    )
    return model


@pytest.mark.parametrize("adapt", [with_nnx_lora, with_qwix_lora, with_other_adapters])
@pytest.mark.cases(exhaustive="nnx", slow="qwix|other")
def test_adapters_are_merged(adapt, tmp_path):
    config = {"tie_embeddings": True, "qkv_bias": True, "out_bias": True, "mlp_bias": True}
    plain = decoder(layers=1, config=config)
    plain.layers[0].down.bias[...] += np.arange(16, dtype="f")
    model = adapt(nnx.clone(plain))
    assert abs(logits(model) - logits(plain)).max() > 0.1
    close(logits(saved(model, tmp_path)), logits(model))


def test_a_save_replaces_an_earlier_one_and_nothing_else(tmp_path, monkeypatch):
    model = decoder(layers=1, **MASTER)
    (tmp_path / "tokenizer.json").write_text("{}")
    jpa.models.save_pretrained(model, tmp_path)
    assert {x.dtype.name for x in load_file(tmp_path / "model.safetensors").values()} == {"float32"}
    with monkeypatch.context() as patch:
        patch.setattr(saving, "MAX_SHARD_BYTES", 4000)
        rounded = jax.tree.map(lambda x: np.float32(x.astype(jnp.bfloat16)), nnx.state(model))
        loaded = saved(model, tmp_path, dtype=jnp.bfloat16)
    jax.tree.map(np.testing.assert_array_equal, nnx.state(loaded), rounded)
    shards = {f"model-0000{i}-of-00002.safetensors" for i in (1, 2)}
    others = {"config.json", "tokenizer.json"}
    assert listing(tmp_path).keys() == {*shards, *others, "model.safetensors.index.json"}
    jpa.models.save_pretrained(model, tmp_path)
    assert listing(tmp_path).keys() == {*others, "model.safetensors"}


def test_what_a_checkpoint_cannot_hold_is_refused_and_the_earlier_save_kept(tmp_path):
    plain = decoder(layers=1)
    jpa.models.save_pretrained(plain, tmp_path)
    before = listing(tmp_path)

    def configured(**fields):
        return lambda x: setattr(x, "config", dataclasses.replace(x.config, **fields))

    head = nnx.Linear(16, 32, rngs=nnx.Rngs(0))
    for said, spoil in {
        "config's activation='gelu'": configured(activation="gelu"),
        "config's final_soft_cap=3.0": configured(final_soft_cap=3.0),
        "config's attention_scale=0.1": configured(attention_scale=0.1),
        "only for a model from from_pretrained": configured(rope_frequencies=(1.0, 0.5)),
        "the model has value_head.bias": lambda x: setattr(x, "value_head", head),
        "the model has unembed.bias": lambda x: setattr(x, "unembed", head),
        "layers.0.down is a Linear that may": lambda x: own_matmul(x.layers[0].down),
        "norm is a Sequential": lambda x: setattr(x, "norm", nnx.Sequential(x.norm)),
    }.items():
        spoil(model := nnx.clone(plain))
        with pytest.raises(NotImplementedError, match=said):
            jpa.models.save_pretrained(model, tmp_path)
    plain.norm.scale[...] *= 1e5
    with pytest.raises(ValueError, match=r"model\.norm\.weight holds 100000.*overflows float16"):
        jpa.models.save_pretrained(plain, tmp_path, dtype=jnp.float16)
    assert listing(tmp_path) == before
    (tmp_path / "adapter_config.json").write_text("{}")
    for folder, said in {tmp_path: "a PEFT adapter", tmp_path / "config.json": "a file"}.items():
        with pytest.raises(FileExistsError, match=said):
            jpa.models.save_pretrained(plain, folder)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", [*CHECKPOINTS, *(f"new {family}" for family in FAMILIES)])
def test_transformers_computes_the_same_from_a_saved_model_with_adapters(case, tmp_path):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    if case in CHECKPOINTS:
        name, overrides = CHECKPOINTS[case]
        folder = tiny.save(tmp_path, name, **overrides)
        model = jpa.models.from_pretrained(folder, jnp.float32, "reference")
    else:
        model = decoder(config=FAMILIES[case.removeprefix("new ")])
    jpa.models.save_pretrained(with_nnx_lora(model), tmp_path / "saved")
    theirs, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "saved", output_loading_info=True
    )
    assert not any(report.values())
    close(theirs(torch.arange(6)[None]).logits[0].detach(), logits(model))
