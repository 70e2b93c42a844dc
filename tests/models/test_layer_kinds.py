"""Layers of several kinds: Gemma 4 and Qwen3.5, against transformers' stored logits."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from jax_paged_attn.models import AttentionLayer, GatedDeltaLayer, SharedKVLayer

pytest.importorskip("transformers", reason="loading checkpoints needs the `models` extra")
from safetensors.numpy import load_file

from jax_paged_attn.models.checkpoint import abstract_model, read_config
from tests.models.test_checkpoints import assert_same
from tests.models.test_models import SIZES, STORED
from tests.models.test_saving import saved
from tests.models.test_training import with_nnx_lora, with_qwix_lora
from tests.nn.test_adapters import BATCH, IDS, close
from tests.serving.toy import greedy, make_engine
from tests.support import oracle, tiny, tiny_mixed
from tests.support.tiny import PROMPT

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
each_family = pytest.mark.parametrize("name", tiny_mixed.CONFIGS)

DELTA = GatedDeltaLayer(num_key_heads=1, num_value_heads=2, key_dim=4, value_dim=4)
ATOL = 5e-5 + oracle.SLACK.out


def logits(model):
    return nnx.jit(lambda model: model.logits(model(IDS % 9, None, BATCH)[0]))(model)


def load(folder, name, dtype=jnp.float32, multimodal=False, **options):
    folder = tiny_mixed.save(folder, name, multimodal)
    return jpa.models.from_pretrained(folder, dtype, "reference", **options)


@each_family
@pytest.mark.cases(slow="gemma", every_jax="qwen")
def test_a_prompt_in_chunks_beside_another_matches_transformers(name, tmp_path):
    model = load(tmp_path, name)
    caches = model.init_caches(num_pages=8, page_size=8, num_states=2)
    step, state, got, done = jpa.make_step(model), nnx.state(model), [], 0
    for i, count in enumerate([1, 9, 2, 11, 1]):
        lengths = [2, count], [2 * i + 2, done + count]
        batch = jpa.Batch.create(*lengths, [[5, 1, 3], [2, 0, 4]], page_size=8, max_tokens=14)
        ids = np.int32([7, 8, *PROMPT[done : done + count], *[10**6] * (12 - count)])
        out, caches = step(state, ids, caches, batch)
        got.append(out[1])
        done += count
    np.testing.assert_allclose(np.stack(got[::2]), STORED["logits"][name], atol=ATOL)


@each_family
@pytest.mark.cases(exhaustive="gemma")
@pytest.mark.slow
def test_the_training_pass_matches_transformers_and_has_the_right_slope(name, tmp_path):
    model = load(tmp_path, name, remat=True)
    ids, batch = np.array([9, 8, 7, *PROMPT, 10**6]), jpa.Batch.unpaged([3, 24], max_tokens=28)

    def loss(model):
        logits = model.logits(model(ids, None, batch)[0])[3 + np.array(STORED["rows"])]
        return -jax.nn.log_softmax(logits)[:, 0].sum(), logits

    run = nnx.jit(nnx.value_and_grad(loss, has_aux=True))
    (before, got), grads = run(model)
    np.testing.assert_allclose(got, STORED["logits"][name], atol=ATOL)
    squares = [float((x**2).sum()) for x in jax.tree.leaves(grads)]
    assert min(squares) > 0
    rate = 0.003 / sum(squares)  # To first order, this step lowers the loss by 0.003.
    nnx.update(model, jax.tree.map(lambda x, g: x - rate * g, nnx.state(model), grads))
    np.testing.assert_allclose(before - run(model)[0][0], 0.003, rtol=0.03)


@each_family
@pytest.mark.cases(slow="gemma")
def test_a_text_tower_loads_and_is_saved_as_it_was(name, tmp_path):
    model = load(tmp_path, name)
    want = load_file(tmp_path / "model.safetensors")
    tower = load(tmp_path, name, multimodal=True)
    assert_same(tower, model)
    assert saved(tower, tmp_path / "saved").config == model.config
    got = load_file(tmp_path / "saved" / "model.safetensors")
    unused = {f"{i}.self_attn.{x}" for i in (3, 4) for x in ("k_proj", "v_proj", "k_norm")}
    unused = {f"model.layers.{x}.weight" for x in unused if name == "gemma4"}
    assert got.keys() == want.keys() - unused
    for key in got:  # Qwen3.5's norms have had 1 added and taken away.
        np.testing.assert_allclose(got[key], want[key], 0, 1e-7 * ("qwen" in name), strict=True)


def assert_generated(cases, tokens, logprobs):
    assert tokens == [case["new_ids"] for case in cases]
    np.testing.assert_allclose(logprobs, [case["logprobs"] for case in cases], atol=ATOL)


@each_family
@pytest.mark.exhaustive
def test_an_engine_generates_transformers_tokens(name, tmp_path):
    engine = make_engine(load(tmp_path, name), num_pages=10, max_num_seqs=4)
    cases = STORED["greedy"][name]
    outputs = engine.generate([PROMPT[: case["prompt_len"]] for case in cases], greedy(10, n=2))
    twice = [case for case in cases for _ in range(2)]
    assert_generated(twice, [x.token_ids for x in outputs], [x.logprobs for x in outputs])
    assert min(engine.stats.preemptions, engine.stats.prefix_hit_tokens) > 0


@each_family
@pytest.mark.exhaustive
def test_a_rollout_generates_transformers_tokens(name, tmp_path):
    cases = STORED["greedy"][name]
    prompts = [PROMPT] * len(cases), [case["prompt_len"] for case in cases]
    options = {"page_size": 4, "max_num_seqs": 3, "max_num_batched_tokens": 8}
    got = jpa.rollout(load(tmp_path, name), *prompts, jax.random.key(0), greedy(10, n=2), **options)
    assert_generated([x for x in cases for _ in range(2)], got.tokens.tolist(), got.logprobs)


@pytest.mark.parametrize("adapt", [with_nnx_lora, with_qwix_lora])
@pytest.mark.parametrize("name", ["gemma4", "qwen3.5"])
@pytest.mark.exhaustive
def test_adapters_take_effect_and_are_merged(name, adapt, tmp_path):
    plain = load(tmp_path, name)
    model = adapt(nnx.clone(plain))
    assert abs(logits(model) - logits(plain)).max() > 0.1
    np.testing.assert_allclose(logits(saved(model, tmp_path / "saved")), logits(model), atol=1e-3)


@each_family
@pytest.mark.exhaustive
def test_transformers_computes_the_same_from_a_saved_model(name, tmp_path):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    jpa.models.save_pretrained(load(tmp_path, name, multimodal=True), tmp_path / "saved")
    theirs, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "saved", output_loading_info=True
    )
    assert not any(report.values())
    got = theirs(torch.tensor([PROMPT])).logits[0, STORED["rows"]].detach()
    np.testing.assert_allclose(got, STORED["logits"][name], atol=ATOL)


def decoder(*kinds, **fields):
    fields = SIZES | {"num_layers": len(kinds), "layer_kinds": kinds} | fields
    config = jpa.models.DecoderConfig(**fields)
    return jpa.models.Decoder(
        config, dtype=jnp.float32, implementation="reference", rngs=nnx.Rngs(0)
    )


GEMMA4 = {"post_norms": True, "activation": "gelu", "embed_scale": 8**0.5, "attention_scale": 1}
NEW = {
    "qwen3_5_text": ([DELTA, AttentionLayer(output_gate=True, rope_frequencies=[1])], {}),
    "gemma4_text": (
        [AttentionLayer(v_norm=True, v_from_k=True, head_dim=8), SharedKVLayer(source=0)],
        GEMMA4 | {"layer_scales": True, "layer_embed_dim": 2},
    ),
}


@pytest.mark.parametrize("family", NEW)
@pytest.mark.exhaustive
def test_a_new_decoder_is_saved_in_its_family_or_refused(family, tmp_path):
    kinds, fields = NEW[family]
    model = decoder(*kinds, **fields, qk_norm=True)
    close(logits(saved(model, tmp_path)), logits(model))
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == family
    wider = dataclasses.replace(kinds[0], intermediate_size=12)
    with pytest.raises(NotImplementedError, match="cannot hold this config's intermediate_size=12"):
        jpa.models.save_pretrained(decoder(wider, kinds[1], **fields, qk_norm=True), tmp_path)


@pytest.mark.exhaustive
def test_any_token_may_stand_where_a_row_is_embedded(tmp_path):
    model, batch = load(tmp_path, "gemma4"), jpa.Batch.unpaged([3])
    given = {"embeds": np.ones((3, 32), np.float32), "embed_mask": np.arange(3) == 1}
    run = jax.jit(lambda ids: model(ids, None, batch, **given)[0])
    np.testing.assert_array_equal(run(np.int32([4, 5, 6])), run(np.int32([4, 9, 6])))


@each_family
@pytest.mark.exhaustive
def test_bfloat16_stays_near_float32_in_any_of_jaxs_modes(name, tmp_path):
    def run():
        model = load(tmp_path, name, jnp.bfloat16)
        caches = model.init_caches(num_pages=1, page_size=32, num_states=1)
        batch = jpa.Batch.create([24], [24], [[0]], page_size=32)
        both = jax.jit(lambda m, ids: [m.logits(m(ids, x, batch)[0]) for x in (caches, None)])
        return np.array(both(model, np.array(PROMPT)))[:, STORED["rows"]]

    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        strict = run()
    np.testing.assert_array_equal(strict, run(), strict=True)
    assert abs(strict - STORED["logits"][name]).mean() < 0.05


@pytest.mark.parametrize(
    ("name", "overrides", "named"),
    [
        ("gemma4", {"enable_moe_block": True}, "enable_moe_block"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"vocab_size_per_layer_input": 40}, "vocab_size_per_layer_input"),
        ("gemma4", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "rms_norm_eps in per_layer"),
        ("qwen3.5", {"model_type": "qwen3_5_moe_text"}, "model_type 'qwen3_5_moe_text'"),
        ("qwen3.5", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3.5", {"rope_parameters": {"rope_theta": 9.0} | tiny._YARN}, "rope_type 'yarn'"),
        ("qwen3.5", {"layer_types": ["sliding_attention"] * 3}, "layer_types 'sliding_attention'"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(name, overrides, named, tmp_path):
    with pytest.raises(NotImplementedError, match=named):
        read_config(tiny_mixed.save(tmp_path, name, **overrides))


def test_kinds_that_do_not_fit_together_are_refused():
    plain = AttentionLayer()
    for said, fields in {
        "layer_kinds needs one entry for each of 2 layers": {"layer_kinds": [plain]},
        r"layer_kinds\[1\] must be an AttentionLayer": {"layer_kinds": [plain, "full"]},
        "source=1, which is not an earlier": {"layer_kinds": [plain, SharedKVLayer(source=1)]},
        "source=0, which is not an earlier": {"layer_kinds": [DELTA, SharedKVLayer(source=0)]},
        "num_kv_heads 3, which must divide": {"layer_kinds": [AttentionLayer(num_kv_heads=3)] * 2},
        "3 rope_frequencies": {"layer_kinds": [AttentionLayer(rope_frequencies=[1, 1, 1])] * 2},
        "leave out sliding_windows": {"layer_kinds": [plain] * 2, "sliding_windows": (2, 2)},
    }.items():
        with pytest.raises((TypeError, ValueError), match=said):
            jpa.models.DecoderConfig(**SIZES | fields)
    with pytest.raises(ValueError, match="num_key_heads 3 must divide num_value_heads 2"):
        dataclasses.replace(DELTA, num_key_heads=3)


def test_each_kind_gets_its_own_cache_and_no_other(tmp_path):
    pool, batch = {"num_pages": 1, "page_size": 4}, jpa.Batch.create([2], [2], [[0]], page_size=4)
    gemma, qwen = (abstract_model(tiny_mixed.save(tmp_path, x)) for x in ("gemma4", "qwen3.5"))
    pages, mixed = gemma.init_caches(**pool), qwen.init_caches(**pool, num_states=3)
    assert [cache and cache.head_dim for cache in pages] == [16, 16, 32, None, None]
    assert [getattr(cache, "num_states", None) for cache in mixed] == [3, None, 3]
    for said, call in {
        "needs num_states, since layer 0 is recurrent": lambda: qwen.init_caches(**pool),
        "layer 0 has none of its own": lambda: qwen.init_caches(**pool, stacked=True),
        "layer 2 has other heads": lambda: gemma.init_caches(**pool, stacked=True),
        r"caches\[0\] must be a StateCache": lambda: qwen([1, 2], pages[:3], batch),
        r"caches\[3\] must be None.*caches\[1\]": lambda: gemma([1, 2], pages[:3] * 2, batch),
        "mask is not for": lambda: qwen([1, 2], mixed, batch, mask=np.ones((2, 4), bool)),
    }.items():
        with pytest.raises((TypeError, ValueError), match=said):
            call()
