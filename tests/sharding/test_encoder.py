"""An encoder-decoder model with its heads sharded, and a rollout of one over replicas."""

import jax
import numpy as np
import pytest

import jax_paged_attn as jpa
from tests.serving.test_encoder import ONE_AT_A_TIME, SOURCES, padded, request
from tests.serving.toy import PROMPTS, greedy, make_engine
from tests.serving.translator import Translator, assert_follows
from tests.sharding.worker import AUTO, EXPLICIT, make_mesh, on_eight_devices


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@on_eight_devices
def test_an_engine_on_a_mesh(kind):
    engine = make_engine(Translator(mesh=make_mesh(kind, model=2)), **ONE_AT_A_TIME)
    (out,) = engine.generate([request(PROMPTS[2], SOURCES[2])], greedy(3))
    assert_follows(Translator(), SOURCES[2], PROMPTS[2], out.token_ids, out.logprobs)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.cases(slow=AUTO, exhaustive=EXPLICIT)
@on_eight_devices
def test_each_replica_encodes_its_own_prompts(kind):
    """It also has no stop token, which the other rollouts over replicas have."""
    model, (inputs, lengths) = Translator(), padded(SOURCES[:4], 0)
    options = {"mesh": make_mesh(kind, data=2), "max_num_seqs": 1, "page_size": 4}
    options |= {"encoder_inputs": inputs, "encoder_lengths": lengths}
    got = jpa.rollout(model, [PROMPTS[2]] * 4, [7] * 4, jax.random.key(0), greedy(3), **options)
    for source, *new in zip(
        SOURCES, np.asarray(got.tokens), np.asarray(got.logprobs), strict=False
    ):
        assert_follows(model, source, PROMPTS[2], *new)
