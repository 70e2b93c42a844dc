"""What warm-up compiles."""

import os
import subprocess
import sys
import types

import jax
import numpy as np
import psutil
import pytest
from flax import nnx

import jax_paged_attn as jpa
from jax_paged_attn.serving.execution.weights import Weights
from tests import ROOT
from tests.serving.toy import PROMPTS, VOCAB, WIDTH, Toy, assert_greedy, greedy, make_engine
from tests.support import codegen


def serve_random_batches(engine, embeds):
    rng, before = np.random.default_rng(0), engine.stats
    while engine.stats.steps < before.steps + 200 or engine.num_unfinished:
        if engine.stats.steps < before.steps + 200 and rng.random() < 0.2:
            prompt = rng.integers(0, VOCAB, rng.integers(1, 20))
            if embeds and rng.random() < 0.3:
                prompt = jpa.Prompt(prompt, rng.normal(size=(len(prompt), WIDTH)))
            params = jpa.SamplingParams(
                temperature=rng.choice([0, 1.0]), top_p=rng.choice([1, 0.5]), n=rng.integers(1, 3)
            )
            engine.add_request(prompt, params)
        engine.step(overlap=rng.random() < 0.5)
    assert engine.stats.copied_pages > before.copied_pages


def test_nothing_compiles_after_warm_up(engine, compilations):
    serve_random_batches(engine, embeds=True)
    assert compilations == []


@codegen.compiling(quickly=True)
def on_four_devices(cache_dir):
    """Prints how many programs warm-up compiled, and how many it found in the cache."""
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    jax.monitoring.register_event_duration_secs_listener(lambda e, _, **__: events.append(e))
    model, mesh = Toy(), jax.sharding.Mesh(np.array(jax.devices()), ("model",))
    columns = jax.NamedSharding(mesh, jax.P(None, "model"))
    model.head.kernel.set_value(jax.device_put(model.head.kernel[...], columns))
    engine = make_engine(model, max_num_seqs=2, compilation_cache_dir=cache_dir)
    events.clear()
    engine.warmup(progress=False)
    print(*(sum(e.endswith(name) for e in events) for name in ("cache_misses", "cache_hits")))

    state = jax.device_get(nnx.state(model))
    events.clear()
    serve_random_batches(engine, embeds=False)
    engine.update_weights(state)
    engine.release_pool()
    (out,) = engine.generate([PROMPTS[1]], greedy())
    assert not [event for event in events if event.endswith("backend_compile_duration")]
    assert_greedy(Toy(), PROMPTS[1], out)


@pytest.mark.slow
def test_nothing_compiles_after_warm_up_on_four_devices_nor_on_a_second_start(tmp_path):
    def start():
        code = f"import {__name__} as test; test.on_four_devices({str(tmp_path)!r})"
        env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
        env["JAX_ENABLE_COMPILATION_CACHE"] = "true"
        return subprocess.check_output([sys.executable, "-c", code], env=env, cwd=ROOT).split()

    assert (start(), start()) == ([b"5", b"0"], [b"0", b"5"])


def test_a_cpu_engine_keeps_its_kernels_transposed_if_memory_allows(model, monkeypatch):
    def head_shapes():
        return [x.shape for x in Weights(model).arrays if x.ndim == 2 and VOCAB in x.shape]

    on_cpu = jax.default_backend() == "cpu"
    assert head_shapes() == [(VOCAB, WIDTH), (VOCAB, WIDTH) if on_cpu else (WIDTH, VOCAB)]
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=1000))
    assert head_shapes() == [(VOCAB, WIDTH), (WIDTH, VOCAB)]
