"""A second start and a recovery map the weights that the first start repacked."""

import os
import signal
from pathlib import Path

from harness import COUNTING, Launch


def answer(client):
    return client.generate(COUNTING, max_new_tokens=6)["details"]["tokens"]


def mapped_files(launch, folder):
    maps = Path(f"/proc/{launch.shards()[0]}/maps").read_text()
    return {line.split(maxsplit=5)[5] for line in maps.splitlines() if str(folder) in line}


def test_replicas_and_restarted_shards_share_one_file(smollm2_exl2, tmp_path):
    flags = ["--weight-cache-dir", tmp_path / "weights"]
    env = {"WEIGHT_CACHE_SHARING": "always"}  # The file system may lack huge pages.
    with Launch(smollm2_exl2, *flags, env=env) as first:
        expected = answer(client := first.client())
        first.wait_for("Saved .* of repacked weights")
        (entry,) = map(str, tmp_path.glob("weights/*/*.cache"))
        assert (mapped_files(first, tmp_path), answer(client)) == ({entry}, expected)

        with Launch(smollm2_exl2, *flags, env=env) as second:
            assert answer(second.client()) == expected
            second.wait_for("Mapped .* of repacked weights")
            assert mapped_files(second, tmp_path) == {entry}

        # The router goes on only if the mapped shard has the fingerprints of the first.
        os.kill(first.shards()[0], signal.SIGKILL)
        first.wait_for("Mapped .* of repacked weights")
        assert answer(client) == expected
