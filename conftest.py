import pytest


@pytest.fixture(scope="session", autouse=True)
def _weight_cache_of_this_run(tmp_path_factory):
    """Keeps the shards that the tests start out of the user's weight cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WEIGHT_CACHE_DIR", str(tmp_path_factory.mktemp("weights")))
        patch.setenv("WEIGHT_CACHE_SIZE", "2")
        yield
