import itertools

import pytest
from loguru import logger

from text_generation_server.utils import progress


@pytest.fixture
def lines():
    found = []
    handler = logger.add(lambda message: found.append(message.record["message"]))
    yield found
    logger.remove(handler)


@pytest.fixture
def tick(monkeypatch):
    """Sets the seconds that pass between two readings of the clock."""
    return lambda step: monkeypatch.setattr(
        progress, "monotonic", itertools.count(0, step).__next__
    )


@pytest.mark.parametrize(
    ("seconds_per_item", "quiet", "expected"),
    [(1, False, ["Working: 50%, about 5 s left"]), (0.1, False, []), (1, True, [])],
)
def test_only_a_slow_loop_is_reported(seconds_per_item, quiet, expected, tick, lines):
    tick(seconds_per_item)
    assert list(progress.track("Working", range(10), quiet=quiet)) == list(range(10))
    assert lines == expected


def test_two_hours_take_about_a_line_a_minute(tick, lines):
    tick(1)
    list(progress.track("Working", range(7205)))
    assert lines[0] == "Working: 0%, about 2 h 0 min left"
    assert 120 <= len(lines) <= 140


def test_a_resumed_transfer_counts_only_new_bytes_as_speed(tick, lines):
    tick(10)
    transfer = progress.Transfer("Downloading", 4000e6)
    transfer.skip(1500e6)
    transfer.advance(100e6)
    assert lines == ["Downloading: 40% of 4,000 MB at 10.0 MB/s, about 4 min left"]
