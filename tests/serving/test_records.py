"""Named fields between host and device."""

import jax
import numpy as np

from jax_paged_attn.serving.execution import records

INNER = np.dtype([("seed", np.uint32, (2,)), ("scale", np.float32)])
OUTER = np.dtype([("count", np.int32), ("items", INNER, (3,))])


def test_the_device_reads_each_field_that_the_host_wrote():
    record = np.zeros((), OUTER)
    record["count"] = -7
    record["items"] = [((i, 2**32 - 1), i / 4) for i in range(3)]
    fields = jax.jit(lambda words: records.unpack(words, OUTER))(records.as_words(record))
    assert fields["count"] == -7
    assert fields["items"]["seed"].tolist() == [[i, 2**32 - 1] for i in range(3)]
    assert fields["items"]["scale"].tolist() == [0, 0.25, 0.5]


def test_the_host_reads_each_field_that_the_device_wrote():
    dtype = np.dtype([("token", np.int32), ("logprob", np.float32)])
    words = records.pack({"logprob": np.float32([-0.5, -2]), "token": np.int32([3, 4])}, dtype)
    assert records.as_records(np.asarray(words), dtype).tolist() == [(3, -0.5), (4, -2)]
