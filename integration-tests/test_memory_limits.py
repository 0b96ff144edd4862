"""Under `ulimit -v` the server fits its cache within the limit, or says that it cannot."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import COUNTING, Launch

MB = 1 << 20
# Keys and values of 30 layers with 3 heads of 64, in float16.
CACHE_BYTES_PER_TOKEN = 2 * 30 * 3 * 64 * 2


@pytest.fixture(scope="module")
def library_bytes():
    """What a shard maps before it loads anything, which depends on the build of torch."""
    script = "import psutil, text_generation_server.service.server as _"
    script += "; print(psutil.Process().memory_info().vms)"
    return int(subprocess.check_output([sys.executable, "-c", script]))


def launch_within(model, size):
    return Launch(model, wrapper=["sh", "-c", f'ulimit -v {size >> 10} && exec "$@"', "sh"])


def test_the_cache_shrinks_to_fit(smollm2_exl2, library_bytes):
    with launch_within(smollm2_exl2, library_bytes + 1000 * MB) as launch:
        client = launch.client()
        launch.wait_for("ulimit -v")
        assert client.metric("tgi_batch_max_total_tokens") * CACHE_BYTES_PER_TOKEN < 1000 * MB
        with ThreadPoolExecutor(4) as pool:
            replies = list(
                pool.map(lambda _: client.generate(COUNTING, max_new_tokens=4), range(4))
            )
        assert [reply["generated_text"] for reply in replies] == [" 13,"] * 4


def test_a_limit_without_room_for_the_model_is_refused_by_name(smollm2_exl2, library_bytes):
    with launch_within(smollm2_exl2, library_bytes + 200 * MB) as launch:
        assert "`ulimit -v` (RLIMIT_AS) allows" in launch.finish(1)
