"""Two processes of two devices each, which talk over loopback only."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import types

import jax
import numpy as np
import psutil
import pytest

import jax_paged_attn as jpa
from jax_paged_attn.serving.checks import kernel_check
from tests import ROOT
from tests.sharding.worker import AUTO, make_mesh
from tests.support import codegen, tiny

LOOPBACK = "127.0.0.1"
PROMPTS = [tiny.PROMPT, tiny.PROMPT[:3], tiny.PROMPT[:17], tiny.PROMPT[5:]]
SIZES = {"page_size": 4, "max_num_seqs": 3, "max_num_batched_tokens": 8}


def script(folder, mesh=None):
    """What a user would run on every host, and here also on one device."""
    model = jpa.models.from_pretrained(folder, implementation="reference", mesh=mesh)
    engine = jpa.Engine(model, **SIZES, num_pages=10)
    params = [
        jpa.SamplingParams(temperature=i % 2, seed=i, n=1 + i % 2, max_tokens=8) for i in range(4)
    ]
    outputs = engine.generate(PROMPTS, params)
    stats = engine.stats
    assert stats.preemptions and stats.copied_pages and stats.prefix_hit_tokens
    engine.update_weights(jax.tree.map(np.negative, jpa.nn.gather_state(model)))
    outputs += engine.generate(PROMPTS[1:2], params[0])
    counts = [stats.steps, stats.preemptions, stats.computed_tokens]
    return engine, {"tokens": [out.token_ids for out in outputs], "schedule": counts}


@codegen.compiling(quickly=True)
def host(rank, port, folder):
    join(rank, port)
    mesh = make_mesh(AUTO, model=4)
    engine, results = script(folder, mesh)
    unseeded = engine.generate([[3]], jpa.SamplingParams(temperature=5, max_tokens=8))
    with pytest.raises(ValueError, match="the requests differ between processes"):
        engine.add_request([1 + rank])
    for prompts in [[1]] * (1 + rank), [[1] * rank]:  # In number; and one host's is refused.
        with pytest.raises(ValueError, match="the requests differ between processes"):
            engine.generate(prompts)
    # Their ids and seeds still agree, and the order of stops does not matter.
    stops = jpa.SamplingParams(stop_token_ids=[1 + rank, 2 - rank])
    engine.abort(engine.add_request([1], stops))

    # Only the second host's kernels are wrong, and only its memory is short, but both raise.
    kernel_check.compare = lambda *_, **__: 2.0 * rank
    with pytest.raises(RuntimeError, match="away from the reference" if rank else "another host"):
        engine._core.check_kernels(None)
    psutil.virtual_memory = lambda: types.SimpleNamespace(available=2 ** (32 - 22 * rank))
    with pytest.raises(ValueError, match="1 KiB is free"):
        jpa.Engine(engine._model, **SIZES)

    psutil.virtual_memory = lambda: types.SimpleNamespace(available=2 ** (32 + rank))
    checked = jpa.Engine(engine._model, **SIZES | {"max_num_seqs": 2**10}, check_kv=True)
    checked.generate(PROMPTS[1:2], jpa.SamplingParams(max_tokens=1))
    listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
    assert {ip.removeprefix("::ffff:") for ip in listening} == {LOOPBACK}
    print(json.dumps([results, unseeded[0].token_ids, checked.num_pages]))


def join(rank, port):
    from jax._src.lib import _jax

    # jax has no option for Gloo's interface, which would otherwise be that of the host's name.
    make = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = lambda **options: make(**options, hostname=LOOPBACK)
    address = f"{LOOPBACK}:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )


@pytest.mark.slow
def test_two_processes_generate_the_same_tokens_as_one(tmp_path):
    pytest.importorskip("transformers")
    folder = str(tiny.save(tmp_path, "qwen2"))
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    with contextlib.ExitStack() as stack:
        hosts = []
        for rank in range(2):
            code = f"import {__name__} as test; test.host({rank}, {port}, {folder!r})"
            env = {key: x for key, x in os.environ.items() if not key.lower().endswith("_proxy")}
            env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "PYTHONHASHSEED": str(rank)}
            hosts.append(
                stack.enter_context(
                    subprocess.Popen(
                        [sys.executable, "-c", code],
                        env=env,
                        cwd=ROOT,
                        stdout=subprocess.PIPE,
                    )
                )
            )
            stack.callback(hosts[-1].kill)
        _, alone = script(folder)
        printed = [process.communicate(timeout=400)[0] for process in hosts]
    assert [process.returncode for process in hosts] == [0, 0]
    first, second = (json.loads(text.splitlines()[-1]) for text in printed)
    assert first == second and first[0] == alone
    # A page takes 8 KiB on each of a host's two devices, and the smaller host has 4 GiB free.
    assert first[2] == 8192
