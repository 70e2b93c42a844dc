"""Whatever the GPU backend accepts must compile, and be right: random calls, emulated."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from tests.conftest import make_backend
from tests.support import latents, options, oracle
from tests.support.scenario import Scenario, Shapes

pytestmark = [pytest.mark.slow, pytest.mark.gpu_compiler]

DIMS = 80, 64, 96, 128, 192, 256
HOPPER_DIMS = *DIMS, 512
CACHE_DTYPES = None, "int8", None, "float8_e4m3fn", "float8_e5m2"
# One architecture takes many calls for each way of copying and multiplying, and its relatives few.
CALLS = {"sm_80": 12, "sm_90a": 18, "sm_100a": 6}
CALLS |= dict.fromkeys(["sm_86", "sm_89", "sm_103a", "sm_120a"], 2)


def cases(counts, in_ci):
    return [
        pytest.param(chip, nth, marks=[] if (chip, nth) in in_ci else pytest.mark.exhaustive)
        for chip, count in counts.items()
        for nth in range(count)
    ]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_sizes(rng):
    """The fields of `Shapes` that do not depend on the heads, and lengths that fit them."""
    mode = pick(rng, "mixed", "mixed", "extend", "decode")
    tokens, longest = (4, 1) if mode == "decode" else pick(rng, (9, 3), (64, 40), (141, 130))
    sizes = {
        "page_size": pick(rng, 16, 32, 48, 64, 128, 256),
        "dtype": pick(rng, jnp.bfloat16, jnp.float16),
        **{"mode": mode, "max_tokens": tokens, "max_seqs": 4},
        **{"max_kv_len": 600, "pool_tokens": 2048},
    }
    return sizes, [(min(longest, 3), 5), (longest, 200), (1, 577)]


def first_accepted(chip, nth, attend):
    """Calls `attend(backend, rng)` with new draws until the backend does not refuse."""
    default = make_backend(f"emulated-{chip}")
    for attempt in itertools.count():
        rng = np.random.default_rng([int(chip[3:].rstrip("a")), nth, attempt])
        blocks = {name: pick(rng, None, None, 64, 128) for name in ("block_q", "block_kv")}
        try:
            return attend(dataclasses.replace(default, **blocks), rng)
        except NotImplementedError as error:
            if "cannot serve this call" not in str(error) or attempt > 50:
                raise


@pytest.mark.parametrize(("chip", "nth"), cases(CALLS, {("sm_100a", 0), ("sm_90a", 1)}))
def test_an_accepted_call_is_right(chip, nth):
    """The head sizes and the caches' dtypes come in turn, and all else at random."""

    def attend(backend, rng):
        heads = pick(rng, (1, 1), (2, 2), (3, 1), (4, 2))
        sizes, lengths = random_sizes(rng)
        heads = pick(rng, heads, (18, 2), (71, 1)) if sizes["mode"] == "decode" else heads
        dims = HOPPER_DIMS if chip == "sm_90a" else DIMS
        dim = dims[nth % len(dims)]
        shapes = Shapes(*heads, dim, pick(rng, dim, pick(rng, *dims)), **sizes)
        chosen = options.draw_all(pick(rng, [], options.random_names(rng)), rng, shapes)
        meant = stored = Scenario.random(shapes, lengths)
        if cache_dtype := CACHE_DTYPES[nth % len(CACHE_DTYPES)]:
            stored, meant, scales = options.quantized(stored, cache_dtype, rng)
        q, cache, batch = stored.paged()
        cache = options.narrowed(cache, cache_dtype, scales) if cache_dtype else cache
        print(backend, shapes, cache_dtype, list(chosen))  # For the report of a failure.
        result = jpa.paged_attention(
            q, cache, batch, return_lse=True, implementation=backend, **chosen
        )
        oracle.assert_matches(meant, *map(np.asarray, result), **chosen)

    first_accepted(chip, nth, attend)


@pytest.mark.parametrize(("chip", "nth"), cases({"sm_90a": 6}, set()))
def test_an_accepted_latent_call_is_right(chip, nth):
    def attend(backend, rng):
        sizes, lengths = random_sizes(rng)
        widths = (128, 256, 512)[nth % 3], (32, 64)[nth % 2]
        shapes = latents.shapes(pick(rng, 1, 3), *widths, **sizes)
        chosen = options.draw_all(pick(rng, [], options.random_names(rng)), rng, shapes)
        scenario = latents.random(shapes, lengths)
        print(backend, shapes, list(chosen))
        result = latents.attend(backend, latents.paged(scenario), **chosen)
        oracle.assert_matches(scenario, *result, scale=latents.SCALE, **chosen)

    first_accepted(chip, nth, attend)


def on_odd_types(scores, at):
    xp = options.numpy_for(scores)
    behind, odd = at.q_pos - at.kv_pos, at.kv_pos % 2 == 1
    steps = xp.sign(behind - 3) + xp.square(behind % 4) - (behind / 4).astype("int32") % 3
    chosen = (xp.maximum(odd, behind > 5) != xp.minimum(odd, behind < 9)) & behind.astype(bool)
    bits = (~behind & 3) ^ (at.head | 1)
    return xp.where(chosen, scores**3 / 9, -scores) + steps / 8 + odd * 0.5 + bits / 4


# What a mod's result depends on decides the layout that Mosaic must find for it.
MODS = {
    "odd types": {"score_mod": on_odd_types},
    "constants": {"score_mod": lambda scores, at: 1.5, "mask_mod": lambda at: True},
    "no position": {
        "score_mod": lambda scores, at: at.head + at.seq,
        "mask_mod": lambda at: at.seq != at.head + 1,
    },
    "no score": {
        "score_mod": lambda scores, at: at.kv_pos % 3,
        "mask_mod": lambda at: at.q_pos % 2 == 0,
    },
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MODS)
@pytest.mark.parametrize("chip", ["sm_89", "sm_90a"])
def test_an_accepted_mod_is_right(chip, name):
    scenario = Scenario.random(Shapes(2, 1, max_tokens=72), [(3, 20), (1, 90), (66, 70)])
    scenario = dataclasses.replace(scenario, q=[q / 4 for q in scenario.q])
    backend = make_backend(f"emulated-{chip}")
    out = jpa.paged_attention(*scenario.paged(), implementation=backend, **MODS[name])
    oracle.assert_matches(scenario, out, None, **MODS[name])
