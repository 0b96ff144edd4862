"""Mistral's `tekken.json`, completed so that transformers converts it without mistral-common.

The file ranks byte strings, as tiktoken does. The special tokens come first among the ids.
"""

import json
from typing import Any

DEFAULT_SETTINGS = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "add_bos_token": True,
}
"""What a `tokenizer_config.json` would say, since these repositories seldom have one."""

_IMPLICIT_VERSIONS = ("v1", "v2", "v3", "v7")
"""Files of these versions need not list their special tokens, which are then the ones below."""
_IMPLICIT_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


def with_special_tokens(content: bytes) -> bytes:
    """The file, with its special tokens listed. Raises ValueError if it is not a tekken file."""
    tekken: Any = json.loads(content)
    if not isinstance(tekken, dict) or not isinstance(tekken.get("config"), dict):
        raise ValueError("it has no `config`")
    if tekken.get("special_tokens") is not None:
        return content
    if (version := tekken["config"].get("version")) not in _IMPLICIT_VERSIONS:
        raise ValueError(f"a file of version {version} must have `special_tokens`")
    tekken["special_tokens"] = [
        {"rank": rank, "token_str": text, "is_control": True}
        for rank, text in enumerate(_IMPLICIT_SPECIAL_TOKENS)
    ]
    return json.dumps(tekken).encode()
