import pytest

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
