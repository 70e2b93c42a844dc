import pytest

import jax_paged_attn as jpa
from tests.serving import words
from tests.serving.toy import WIDTH, Toy, make_engine


@pytest.fixture(scope="session")
def model():
    return Toy()


@pytest.fixture(scope="session")
def shared_engine(model):
    return make_engine(model)


@pytest.fixture
def engine(shared_engine):
    """Warm, with an empty prefix cache. A test must leave no request and no page behind."""
    shared_engine.warmup(embed_dim=WIDTH, progress=False)  # jax's caches may have been cleared.
    shared_engine.release_pool()
    yield shared_engine
    assert (shared_engine.num_unfinished, shared_engine.num_free_pages) == (0, 16)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny checkpoint with the tokenizer of `words`."""
    pytest.importorskip("tokenizers", reason="text needs the `models` extra")
    from tests.support import tiny

    return tiny.save(words.save_tokenizer(tmp_path_factory.mktemp("llm")), "llama")


@pytest.fixture(scope="session")
def llm(folder):
    sizes = {"num_pages": 8, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    return jpa.LLM(folder, None, "reference", **sizes)
