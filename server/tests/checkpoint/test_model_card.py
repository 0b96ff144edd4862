"""The pipeline tag in a model card's YAML."""

import pytest

from logged import logged_warnings
from text_generation_server.checkpoint.model_card import pipeline_tag


@pytest.mark.parametrize(
    ("metadata", "tag", "is_broken"),
    [
        (b"pipeline_tag:\n  text-generation  # a comment", "text-generation", False),
        (b"pipeline_tag: [text-generation]", None, False),
        (b"license: [mit", None, True),
        (b"- a list", None, True),
        (b"author: Andr\xe9", None, True),
    ],
)
def test_a_card_is_read_as_yaml_and_a_broken_one_only_warns(tmp_path, metadata, tag, is_broken):
    (tmp_path / "README.md").write_bytes(b"---\n" + metadata + b"\n---\n")
    with logged_warnings() as warnings:
        assert pipeline_tag(tmp_path) == tag
    assert ["README.md" in warning for warning in warnings] == [True] * is_broken
