"""The engine and `rollout` on a mesh."""

import contextlib
import functools
import io
import types

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from flax import nnx
from jax import P

import jax_paged_attn as jpa
from jax_paged_attn import cli
from tests.serving.test_kernel_check import OneKeyShort, calls_of, check_kernels
from tests.serving.test_sizing import default_limits
from tests.serving.test_warmup import serve_random_batches
from tests.serving.toy import PROMPTS, VOCAB, Toy, assert_greedy, greedy, make_engine
from tests.sharding.test_operations import collectives
from tests.sharding.worker import AUTO, EXPLICIT, make_mesh, on_eight_devices

pytestmark = pytest.mark.slow
CONFIG = jpa.models.DecoderConfig(
    vocab_size=VOCAB,
    hidden_size=16,
    intermediate_size=24,
    num_layers=1,
    num_heads=8,
    num_kv_heads=4,
    head_dim=4,
)


def decoder(mesh=None, seed=0, implementation="reference"):
    """The reference compiles quickest."""
    return jpa.models.Decoder(
        CONFIG, dtype=jnp.float32, implementation=implementation, rngs=nnx.Rngs(seed), mesh=mesh
    )


@pytest.mark.parametrize(("devices", "kind"), [(4, AUTO), (8, EXPLICIT)])
@on_eight_devices
@pytest.mark.cases(exhaustive="8-Explicit")
def test_nothing_compiles_after_warm_up_on_a_mesh(devices, kind):
    mesh, other = make_mesh(kind, model=devices), decoder(seed=1)
    states = nnx.state(decoder(mesh, seed=2)), jax.device_get(nnx.state(other))
    engine = make_engine(decoder(mesh), max_num_seqs=2)
    engine.warmup(embed_dim=16 if kind == EXPLICIT else None, progress=False)
    events = []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    serve_random_batches(engine, embeds=kind == EXPLICIT)
    for state in states:  # With the mesh's layout, and with the plain one.
        engine.update_weights(state)
        outputs = engine.generate(PROMPTS, greedy())
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not [event for event in events if event.endswith("backend_compile_duration")]
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        assert_greedy(other, prompt, output)


@on_eight_devices
def test_the_checking_mode_with_drafts_scales_and_copies_of_heads():
    options = {"check_kv": True, "num_speculative_tokens": 2, "max_num_seqs": 1}
    scales = {"k_scale": [2, 3, 4, 5], "v_scale": 0.3}
    engine = make_engine(decoder(make_mesh(EXPLICIT, model=8)), **options, cache_options=scales)
    prompt = [1, 2, 3] * 3
    assert_greedy(decoder(), prompt, *engine.generate([prompt], greedy()))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@on_eight_devices
def test_a_meshs_pages_come_back_from_host_memory(kind):
    sizes = {"num_pages": 9, "max_num_seqs": 1, "host_cache_bytes": 2**20}
    engine = make_engine(decoder(make_mesh(kind, model=2)), **sizes)
    for prompt in PROMPTS[1], PROMPTS[5], PROMPTS[1]:
        assert_greedy(decoder(), prompt, *engine.generate([prompt], greedy()))
    assert engine.stats.restored_pages > 4


@on_eight_devices
def test_an_engine_follows_a_cache_that_alone_has_a_mesh():
    model, mesh = decoder(), make_mesh(EXPLICIT, model=2)
    engine = make_engine(model, max_num_seqs=1, cache_options={"mesh": mesh})
    assert_greedy(model, PROMPTS[2], *engine.generate([PROMPTS[2]], greedy()))
    (cache,) = engine._loop.runner.caches
    assert cache.to_pages()[0].sharding.shard_shape((16, 4, 4, 4)) == (16, 2, 4, 4)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@on_eight_devices
@pytest.mark.cases(exhaustive="Auto")
def test_the_kernel_check_takes_one_devices_share_of_a_mesh(kind):
    mesh = make_mesh(kind, model=2)

    def engine(implementation):
        model = Toy(implementation=implementation, mesh=mesh, score_mod=lambda x, at: x + at.head)
        return make_engine(model, max_num_seqs=1)

    with jax.set_mesh(mesh):
        right = engine("reference")
        assert {(x.q.shape[1], x.head_ids.shape) for *_, x in calls_of(right)} == {(1, (1,))}
        check_kernels(right)
        with pytest.raises(RuntimeError, match="away from the reference"):
            check_kernels(engine(OneKeyShort()))


@on_eight_devices
def test_the_default_pool_follows_each_devices_share_of_a_page():
    def pages(devices, kind):
        layer = {"num_heads": 8, "head_dim": 128, "mesh": make_mesh(model=devices)}
        attention = nnx.eval_shape(lambda: jpa.nn.PagedAttention(8, **layer, rngs=nnx.Rngs(0)))
        model = types.SimpleNamespace(init_caches=attention.init_cache)
        device = types.SimpleNamespace(platform=kind, memory_stats=lambda: {"bytes_limit": 2**28})
        return default_limits(model, [device] * devices, memory_fraction=1).num_pages

    assert [pages(n, "gpu") for n in (1, 8)] == [2048, 8 * 2048]  # A whole page is 128 KiB.
    with pytest.MonkeyPatch.context() as patch:
        memory = types.SimpleNamespace(available=2**28)
        patch.setattr(psutil, "virtual_memory", lambda: memory)
        assert [pages(n, "cpu") for n in (1, 8)] == [2048, 2048]  # They share one memory.


@pytest.mark.parametrize("kind", [AUTO, pytest.param(EXPLICIT, marks=pytest.mark.exhaustive)])
@on_eight_devices
def test_scores_and_constraints_on_a_mesh_are_those_on_one_device(kind):
    params = jpa.SamplingParams(
        seed=0, max_tokens=3, logprobs=2, repetition_penalty=2, logit_bias={1: 2}
    )

    def results(mesh):
        engine = jpa.Engine(decoder(mesh), num_pages=4, max_num_seqs=1, max_num_batched_tokens=4)
        (out,), (score,) = engine.generate([[3, 4, 5]], params), engine.score([[3]], [[4, 5]])
        top = [x for each in out.top_logprobs for pair in each.items() for x in pair]
        return [*out.token_ids, *out.logprobs, *top, *score.logprobs]

    np.testing.assert_allclose(results(make_mesh(kind, model=2)), results(None), atol=1e-4)


TOKENS = np.random.default_rng(0).integers(0, VOCAB, (4, 6))
LENGTHS = np.array([6, 1, 3, 5])
PARAMS = jpa.SamplingParams(max_tokens=7, n=2, top_p=0.9, stop_token_ids=range(0, VOCAB, 3))


def roll_out(model, tokens=TOKENS, lengths=LENGTHS, **options):
    return jpa.rollout(model, tokens, lengths, jax.random.key(0), PARAMS, page_size=4, **options)


@functools.cache
def on_one_device():
    result = jax.device_get(roll_out(decoder()))
    assert result.lengths[:4].max() != result.lengths[4:].max()  # One replica stops first.
    return result


def assert_same_rollout(got):
    np.testing.assert_array_equal(got.tokens, on_one_device().tokens)
    np.testing.assert_allclose(got[2:], on_one_device()[2:], atol=1e-5)


@pytest.mark.parametrize(
    ("data", "model", "kind", "name"),
    [(4, 1, AUTO, "xla"), (2, 2, AUTO, "reference"), (2, 4, EXPLICIT, "reference")],
)
@on_eight_devices
@pytest.mark.cases(exhaustive="2-2-Auto")
def test_replicas_roll_out_the_same_tokens(data, model, kind, name):
    mesh = make_mesh(kind, data=data, model=model)
    graph, state = nnx.split(decoder(mesh if model > 1 else None, implementation=name))
    run = jax.jit(lambda state, *prompts: roll_out(nnx.merge(graph, state), *prompts, mesh=mesh))
    compiled = run.lower(state, TOKENS, LENGTHS).compile()
    got = compiled(state, TOKENS, LENGTHS)
    assert_same_rollout(got)
    assert got.tokens.sharding.shard_shape((8, 7)) == (8 // data, 7)
    # The logits' gather; and for prefill and for decode, the embedding, attention and the MLP.
    assert collectives(compiled) == (["all-gather"] + ["all-reduce"] * 6 if model > 1 else [])


@on_eight_devices
def test_a_rollout_inside_a_users_shard_map():
    mesh = make_mesh(data=2, model=2)
    graph, state = nnx.split(decoder(mesh))
    in_specs = jax.tree.map(lambda x: x.sharding.spec, state), P("data"), P("data")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=in_specs, out_specs=P("data"))
    def run(state, tokens, lengths):
        return roll_out(nnx.merge(graph, state), tokens, lengths, mesh=mesh)

    assert_same_rollout(run(state, TOKENS, LENGTHS))


@pytest.mark.parametrize("how", [AUTO, EXPLICIT, "shard_map"])
@on_eight_devices
@pytest.mark.exhaustive
def test_replicas_refill_their_own_slots_and_number_rows_over_all(how):
    def run(model, tokens, lengths, bias, **options):
        def processor(logits, tokens, length, row):
            return logits + bias[row]

        return roll_out(model, tokens, lengths, logits_processor=processor, **options)

    def on_the_mesh(state, *arguments):
        sizes = {"max_num_seqs": 3, "max_num_batched_tokens": 4}
        return run(nnx.merge(graph, state), *arguments, mesh=mesh, **sizes)

    mesh = make_mesh(AUTO if how == "shard_map" else how, data=2, model=2)
    graph, state = nnx.split(decoder(mesh))
    if how == "shard_map":
        specs = jax.tree.map(lambda x: x.sharding.spec, state), P("data"), P("data"), P()
        on_the_mesh = jax.shard_map(on_the_mesh, mesh=mesh, in_specs=specs, out_specs=P("data"))
    bias = jax.random.normal(jax.random.key(1), (8, VOCAB)) * 3
    got = jax.jit(on_the_mesh)(state, TOKENS, LENGTHS, bias)
    want = run(decoder(), TOKENS, LENGTHS, bias)
    np.testing.assert_array_equal(got.tokens, want.tokens)
    np.testing.assert_allclose(got[2:], want[2:], atol=1e-5)


@pytest.mark.optimized
@on_eight_devices
@pytest.mark.exhaustive
def test_smollm2_on_three_devices_gives_its_golden_tokens():
    from tests.models import test_smollm2 as golden

    llm = golden.load(mesh=make_mesh(model=3), max_num_batched_tokens=576)
    golden.assert_golden(llm.generate([case["prompt"] for case in golden.CASES], golden.GREEDY))
    assert llm.model.embed.embedding[...].addressable_shards[0].data.shape == (49152 // 3, 576)


@on_eight_devices
def test_the_command_splits_a_model(tmp_path):
    from tests.test_cli import save_with_tokenizer

    model, meshes = save_with_tokenizer(tmp_path), []

    def run(*flags):
        flags = "--model", model, "--max-tokens=1", "--implementation=reference", *flags
        with contextlib.redirect_stdout(io.StringIO()) as out:
            return cli.main(["generate", *flags, "w3 w4", "w9"]), out.getvalue()

    def load(*arguments, **options):
        llm = jpa.LLM(*arguments, **options)
        meshes.append(llm.model.embed.embedding[...].sharding.num_devices)
        return llm

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cli, "LLM", load)
        split, plain = run("--tensor-parallel=2"), run()
    assert split == plain and split[0] == 0 and meshes == [2, 1]
