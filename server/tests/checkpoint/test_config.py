import pytest

from text_generation_server.checkpoint import Config
from text_generation_server.utils.errors import UserError


def test_null_counts_as_absent():
    config = Config({"window": None, "size": 8.0, "cap": 30})
    assert (config.integer("window", 4), config.integer("size"), config.number("cap")) == (4, 8, 30)
    assert config.optional_integer("window") is config.optional_integer("absent") is None
    assert config.optional_number("cap") == 30.0
    assert config.texts("window") is None


@pytest.mark.parametrize(
    ("getter", "value"),
    [
        (Config.integer, None),
        (Config.integer, True),
        (Config.integer, 1.5),
        (Config.integer, 2**31),
        (Config.integer, float("inf")),
        (Config.optional_integer, "8"),
        (Config.number, float("nan")),
        (Config.text, 3),
        (Config.texts, ["a", 1]),
        (Config.numbers, None),
        (Config.numbers, [1, True]),
        (Config.numbers, [1, float("nan")]),
        (Config.section, []),
        (lambda config, key: config.flag(key, False), "false"),
    ],
)
def test_bad_values_name_the_key_and_file(getter, value):
    with pytest.raises(UserError, match=r"`key` .*some/config\.json"):
        getter(Config({"key": value}, "some/config.json"), "key")


def test_a_byte_order_mark_is_accepted(tmp_path):
    (tmp_path / "config.json").write_bytes(b'\xef\xbb\xbf{"model_type":\r\n"llama"}')
    assert Config.read(tmp_path / "config.json").model_type == "llama"


@pytest.mark.parametrize("content", [b'{"a": 1,}', b"[]", b"\xff\xfe"])
def test_unreadable_json_names_the_file(content, tmp_path):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(UserError, match=r"config\.json .*JSON"):
        Config.read(tmp_path / "config.json")
