"""The Tunix rollout, against Tunix's own sampler and trainer. `make test-tunix` runs these."""

import concurrent.futures
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

pytest.importorskip("tunix", reason="`make test-tunix` installs Tunix, in its own environment")
import optax
import qwix
from tunix.models.gemma import model as gemma
from tunix.models.gemma3 import model as gemma3
from tunix.models.llama3 import model as llama3
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen3 import model as qwen3
from tunix.rl import common, utils
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rl_cluster import ClusterConfig, RLEngine, RLTrainingConfig, Role
from tunix.rl.rollout.base_rollout import CacheConfig, RolloutConfig
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

from jax_paged_attn.integrations.tunix import PagedRollout
from tests.sharding.worker import make_mesh, on_eight_devices

PAD, BOS, EOS, VOCAB, NEW = 0, 1, 2, 40, 6
PROMPTS = ["5 6 7 8 9 10 11 12 13", "20", "5 6 7 8 9 10 11 12 13", "30 31 32"]
CONFIG = RolloutConfig(
    max_tokens_to_generate=NEW,
    max_prompt_length=10,
    kv_cache_size=16,
    temperature=0.7,
    top_k=10,
    return_logprobs=True,
)
ENGINE = {"page_size": 4, "num_pages": 16, "max_num_seqs": 4, "max_num_batched_tokens": 8}
SIZES = {"num_layers": 2, "embed_dim": 16, "hidden_dim": 24, "num_heads": 4, "num_kv_heads": 2}
SIZES |= {"head_dim": 8}
LLAMA = SIZES | {"vocab_size": VOCAB, "rope_theta": 500, "norm_eps": 1e-5}
GEMMA = SIZES | {"num_embed": VOCAB, "sliding_window_size": 3}
GEMMA2 = GEMMA | {"use_post_attn_norm": True, "use_post_ffw_norm": True}
GEMMA2 |= {"final_logit_softcap": 5.0, "attn_logits_soft_cap": 1.0}
GEMMA2["attention_types"] = gemma.AttentionType.LOCAL_SLIDING, gemma.AttentionType.GLOBAL
MODELS = {
    "llama3": (llama3.Llama3, llama3.ModelConfig(**LLAMA)),
    "qwen2": (qwen2.Qwen2, qwen2.ModelConfig(**LLAMA, use_tied_embedding=True)),
    "qwen3": (qwen3.Qwen3, qwen3.ModelConfig(**LLAMA)),
    "gemma2": (gemma.Gemma, gemma.ModelConfig(**GEMMA2)),
    "gemma3": (gemma3.Gemma3, gemma3.ModelConfig(**GEMMA, param_dtype=jnp.float32)),
}


class Numbers:
    """A tokenizer whose words are its ids."""

    def encode(self, text):
        return [int(word) for word in text.split()]

    def decode(self, ids):
        return " ".join(map(str, ids))

    def pad_id(self):
        return PAD

    def bos_id(self):
        return BOS

    def eos_id(self):
        return EOS


def randomize(model, seed=0, of=nnx.Param):
    """Tunix starts some kernels at zero."""
    draw = np.random.default_rng(seed).normal
    state = nnx.state(model, of)
    values = jax.tree.map(lambda x: jnp.float32(draw(x.ndim == 1, 0.3, x.shape)), state)
    nnx.update(model, values)
    return model


def make(name="qwen3", **fields):
    kind, config = MODELS[name]
    config = dataclasses.replace(config, **fields)
    return randomize(nnx.eval_shape(lambda: kind(config, rngs=nnx.Rngs(0))))


def with_lora(model):
    provider = qwix.LoraProvider(module_path=".*_proj|lm_head", rank=2, alpha=3)
    inputs = model.get_model_input()
    adapted = qwix.apply_lora_to_model(model, provider, **inputs, rngs=nnx.Rngs(0))
    return randomize(adapted, 1, nnx.LoRAParam)


def rollout_of(model, config=CONFIG, **options):
    options = {"tokenizer": Numbers(), "rollout_config": config} | ENGINE | options
    return PagedRollout(rollout_actor=model, **options)


def padded(rows):
    return np.array([np.pad(row, (0, NEW - len(row))) for row in rows])


def worst_error(model, output, temperature=CONFIG.temperature):
    """Of the log-probabilities from the trainer's, which takes a drawn PAD for padding."""
    tokens = padded(output.tokens)
    want = common.compute_per_token_logps(
        *nnx.split(model),
        prompt_tokens=output.left_padded_prompt_tokens,
        completion_tokens=tokens,
        pad_id=PAD,
        eos_id=EOS,
        temperature=temperature,
    )
    compared = np.cumprod(tokens != PAD, axis=1) == 1
    assert compared.sum() > len(tokens)
    return abs(padded(output.logprobs) - np.asarray(want))[compared].max()


@pytest.fixture(scope="module")
def served():
    model = make()
    return model, rollout_of(model)


@pytest.mark.parametrize("name", MODELS)
def test_each_family_has_its_trainers_logprobs(name):
    # Tunix's Gemma 2 compares positions with columns, so left padding would shift its window.
    model, prompts = make(name), PROMPTS[:1] * 4 if name == "gemma2" else PROMPTS
    assert worst_error(model, rollout_of(model).generate(prompts, CONFIG)) < 1e-4


def test_a_model_that_trains_with_flash_attention_and_remat_is_served_and_left_alone():
    model = make(use_flash_attention=True, remat_config=qwen3.RematConfig.DECODER)
    assert worst_error(make(), rollout_of(model).generate(PROMPTS, CONFIG)) < 1e-4
    assert model.layers[0].attn.config.use_flash_attention


@pytest.mark.filterwarnings("ignore:Some donated buffers", "ignore:Using deprecated _init_cache")
def test_greedy_outputs_are_the_default_samplers(served):
    (model, ours), cache = served, CacheConfig(16, num_layers=2, num_kv_heads=2, head_dim=8)
    config = dataclasses.replace(CONFIG, top_p=None, temperature=1.0)
    stop = int(ours.generate(PROMPTS, config).tokens[0][3])
    config.eos_tokens = [EOS, stop]
    default, prompts = VanillaRollout(model, Numbers(), cache), [*PROMPTS[:3], "1 30 0 32"]
    for given in {"prompts": prompts}, {"prompts": None, "prompt_token_ids": [[9, 0, 4]] * 4}:
        got, want = (x.generate(rollout_config=config, **given) for x in (ours, default))
        assert got.text == want.text
        for name in "left_padded_prompt_tokens", "prompt_lengths":
            np.testing.assert_array_equal(getattr(got, name), getattr(want, name))
        np.testing.assert_array_equal(padded(got.tokens), padded(want.tokens))
        np.testing.assert_allclose(padded(got.logprobs), padded(want.logprobs), atol=1e-4)
    assert len(ours.generate(PROMPTS, config).tokens[0]) <= 3


def test_draws_differ_by_row_and_by_call_but_a_seed_repeats_a_run(served):
    config = dataclasses.replace(CONFIG, seed=jax.random.key(3), temperature=3.0)
    runs = [
        [text for _ in range(2) for text in rollout.generate(["7"] * 2, config).text]
        for rollout in (rollout_of(served[0]), rollout_of(served[0]))
    ]
    assert runs[0] == runs[1] and len(set(runs[0])) == 4


def test_threads_with_other_temperatures_each_get_their_own(served):
    model, rollout = served

    def error_at(temperature):
        output = rollout.generate(PROMPTS, dataclasses.replace(CONFIG, temperature=temperature))
        return worst_error(model, output, temperature)

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert max(threads.map(error_at, [0.7, 2.0, 0.7, 2.0] * 2)) < 1e-4


def test_the_served_weights_change_at_a_sync_and_nothing_compiles(compilations):
    model = with_lora(make())
    rollout, before = rollout_of(model), nnx.clone(model)
    rollout.engine.warmup(progress=False)
    for seed in 2, 3:
        randomize(model, seed, nnx.LoRAParam)
        stale = rollout.generate(PROMPTS, CONFIG)
        assert worst_error(before, stale) < 1e-4 and worst_error(model, stale) > 0.1
        compilations.clear()
        rollout.release_for_training()
        rollout.update_params(nnx.state(model, nnx.LoRAParam), (nnx.LoRAParam,))
        output, before = rollout.generate(PROMPTS, CONFIG), nnx.clone(model)
        assert worst_error(model, output) < 1e-4
    assert not compilations
    logprobs = rollout.get_per_token_logps(output.left_padded_prompt_tokens, padded(output.tokens))
    np.testing.assert_allclose(logprobs[:, 0], padded(output.logprobs)[:, 0], atol=1e-4)


def test_the_weights_are_not_copied_and_yet_a_learner_would_sync_them(served):
    model, rollout = served

    def buffers(model):
        return [x.unsafe_buffer_pointer() for x in jax.tree.leaves(nnx.state(model))]

    for _ in range(2):
        assert buffers(rollout.model()) == buffers(model)
        assert not utils.is_sharing_weights(model, rollout.model())
        rollout.update_params(nnx.state(model))


def test_data_type_rounds_the_served_weights():
    model = make("llama3")
    config = dataclasses.replace(CONFIG, data_type=jnp.bfloat16)
    rollout = rollout_of(model, config)
    rollout.update_params(nnx.state(randomize(model, 1)))
    assert {x.dtype.name for x in jax.tree.leaves(nnx.state(rollout.model()))} == {"bfloat16"}
    assert 1e-4 < worst_error(model, rollout.generate(PROMPTS, config)) < 0.2


def test_what_it_cannot_do_is_refused(served):
    _, rollout = served
    for name, value in {"beam_size": 2, "num_logprobs": 5, "return_logits": True}.items():
        with pytest.raises(NotImplementedError, match=f"{name}={value}"):
            rollout.generate(PROMPTS, dataclasses.replace(CONFIG, **{name: value}))
    with pytest.raises(ValueError, match="10 tokens and max_tokens_to_generate=7 do not fit in 16"):
        rollout.generate(PROMPTS, dataclasses.replace(CONFIG, max_tokens_to_generate=7))
    with pytest.raises(ValueError, match=r"params has layers\.2\..* lacks"):
        rollout.update_params(nnx.state(make(num_layers=3)))
    with pytest.raises(ValueError, match=r"params has layers\.0\.mlp.* as \[8, 16\], but"):
        rollout.update_params(nnx.state(make(hidden_dim=8)))


def two_grpo_steps(actor, mesh, rollout_mesh, **cluster_options):
    steps = []

    class Watched(PagedRollout):
        def generate(self, *args, **options):
            output = super().generate(*args, **options)
            trained = jax.device_get(nnx.clone(cluster.actor_trainer.model))
            steps.append((trained, output))
            return output

    training = RLTrainingConfig(actor_optimizer=optax.adam(0.03), eval_every_n_steps=9, max_steps=2)
    config = ClusterConfig(
        role_to_mesh={Role.ACTOR: mesh, Role.REFERENCE: mesh, Role.ROLLOUT: rollout_mesh},
        rollout_engine=functools.partial(Watched, **ENGINE),
        training_config=training,
        rollout_config=CONFIG,
        **cluster_options,
    )
    cluster = RLEngine(actor=actor, reference=make(), tokenizer=Numbers(), cluster_config=config)

    def reward(prompts, completions, **_):
        return [sum(Numbers().encode(text)) / 100 for text in completions]

    GRPOLearner(cluster, GRPOConfig(num_generations=2), reward).train(
        [{"prompts": np.array(PROMPTS[:2])}, {"prompts": np.array(PROMPTS[2:])}]
    )
    assert cluster.global_steps == cluster.actor_trainer.train_steps == len(steps) == 2
    errors = [worst_error(trained, output) for trained, output in steps]
    stale = worst_error(steps[0][0], steps[1][1])
    print(f"errors from the trainer: {errors}; from its weights of a step before: {stale}")
    assert max(errors) < 1e-4 and stale > 0.05


@pytest.mark.parametrize("kind", ["all weights", "lora", "offloaded"])
def test_grpo_takes_two_steps_on_policy(kind):
    mesh = make_mesh(fsdp=1, tp=1)
    actor = with_lora(make()) if kind == "lora" else make()
    two_grpo_steps(actor, mesh, mesh, offload_to_cpu=kind == "offloaded")


@pytest.mark.parametrize("colocated", [True, False])
@on_eight_devices
def test_grpo_takes_two_steps_on_a_mesh(colocated):
    # CPU devices change layouts via the host, which Tunix forbids in a sync. So both are 2x2.
    mesh, apart = (make_mesh(devices=jax.devices()[i : i + 4], fsdp=2, tp=2) for i in (0, 4))
    two_grpo_steps(make(), mesh, mesh if colocated else apart)
