"""Each value of `tokenizer.ggml.model`, as a BPE tokenizer of the `tokenizers` library."""

import math
from collections.abc import Callable
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from text_generation_server.checkpoint.gguf.pretokenizers import PRE_TOKENIZERS, PreTokenizer
from text_generation_server.checkpoint.gguf.vocabulary import PREFIX, TokenType, Vocabulary
from text_generation_server.utils.errors import UserError

Merges = list[tuple[str, str]]

_SPACE = "\u2581"
"""How SentencePiece writes a space."""

_MAX_PIECE_LENGTH = 512
"""SentencePiece's own limit. Deriving a piece's merges takes the square of its length."""


class TokenizerModel(NamedTuple):
    pipeline: Tokenizer
    """Everything but the tokens, the merges and the post-processor."""
    merges: Callable[[Vocabulary, dict[str, int]], Merges]
    adds_bos: bool
    default_ids: dict[str, int]
    """The named tokens of a file that does not state them."""


def tokenizer_model(vocabulary: Vocabulary) -> TokenizerModel:
    """Reads none of the arrays. To a refusal, `assets` adds how to use the source's tokenizer."""
    name = vocabulary.value(PREFIX + "model", str, "")
    if name not in _MODELS:
        found = f"a tokenizer of the kind {name!r}, which is not supported"
        raise UserError(f"{vocabulary.origin} has {found if name else 'no tokenizer'}")
    for key in ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces"):
        if vocabulary.value(PREFIX + key, bool, False):
            raise UserError(f"`{PREFIX}{key}` in {vocabulary.origin} is not supported")
    return _MODELS[name](vocabulary)


def _byte_level(vocabulary: Vocabulary) -> TokenizerModel:
    rules = _splitting_rules(vocabulary)
    pipeline = Tokenizer(models.BPE(ignore_merges=rules.ignore_merges))
    pipeline.normalizer = normalizers.Sequence(_nfc(vocabulary, rules.is_nfc))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([*splits, spelling])
    pipeline.decoder = decoders.ByteLevel()
    return TokenizerModel(pipeline, _listed_merges, rules.adds_bos, {})


def _splitting_rules(vocabulary: Vocabulary) -> PreTokenizer:
    # Converters wrote "default" for a pre-tokenizer that they did not recognize.
    name = vocabulary.value(PREFIX + "pre", str, "default")
    if name == "default":
        raise UserError(
            f"{vocabulary.origin} does not name its pre-tokenizer in `{PREFIX}pre`, so its text "
            "cannot be split as the model expects; use a newer conversion"
        )
    if name not in PRE_TOKENIZERS:
        raise UserError(
            f"{vocabulary.origin} has the pre-tokenizer {name!r}, which is not supported"
        )
    return PRE_TOKENIZERS[name]


def _sentencepiece(vocabulary: Vocabulary) -> TokenizerModel:
    pipeline = _byte_fallback(vocabulary, adds_space=True)
    return TokenizerModel(pipeline, _merges_by_score, True, {"unknown": 0, "bos": 1, "eos": 2})


def _gemma4(vocabulary: Vocabulary) -> TokenizerModel:
    return TokenizerModel(_byte_fallback(vocabulary, adds_space=False), _listed_merges, True, {})


def _byte_fallback(vocabulary: Vocabulary, adds_space: bool) -> Tokenizer:
    """A space goes before the text and after each added token, unless the file says otherwise."""
    key = PREFIX + "metaspace.prepend_scheme"
    if (scheme := vocabulary.value(key, str, "always")) not in ("always", "first", "never"):
        raise vocabulary.damaged(key, f"is {scheme!r}")
    if not vocabulary.value(PREFIX + "add_space_prefix", bool, adds_space or scheme == "first"):
        scheme = "never"
    pipeline = Tokenizer(models.BPE(byte_fallback=True, fuse_unk=True))
    # Metaspace would add no space to a text that starts with one, as SentencePiece does.
    prefix = [normalizers.Prepend(_SPACE)] if scheme == "always" else []
    spaces = normalizers.Replace(" ", _SPACE)
    pipeline.normalizer = normalizers.Sequence([*_nfc(vocabulary, False), *prefix, spaces])
    if scheme == "first":
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
    stages = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    strip = [] if scheme == "never" else [decoders.Strip(" ", left=1)]
    pipeline.decoder = decoders.Sequence([*stages, *strip])
    return pipeline


def _nfc(vocabulary: Vocabulary, default: bool) -> list[normalizers.Normalizer]:
    return [normalizers.NFC()] if vocabulary.value(PREFIX + "normalizer.nfc", bool, default) else []


def _listed_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> Merges:
    key, merges = PREFIX + "merges", []
    for merge in vocabulary.array(key, str):
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise vocabulary.damaged(key, f"has {merge[:100]!r}, not two tokens that make a third")
        merges.append((left, right))
    return merges


def _merges_by_score(vocabulary: Vocabulary, ids: dict[str, int]) -> Merges:
    """SentencePiece joins whichever two neighbours make the piece with the highest score.

    Among equal scores, such as those of Llama's runs of spaces, it takes the leftmost pair. Ranking
    longer left halves first does the same: the piece that has just grown goes on growing.
    """
    key, types, normal = PREFIX + "scores", vocabulary.types, TokenType.NORMAL.value
    scores = vocabulary.array(key, float, len(types))
    if any(map(math.isnan, scores)):
        raise vocabulary.damaged(key, "has a NaN")
    pieces = {text: scores[index] for text, index in ids.items() if types[index] == normal}
    if max(map(len, pieces), default=0) > _MAX_PIECE_LENGTH:
        raise vocabulary.damaged(PREFIX + "tokens", "has a piece too long for SentencePiece")
    if len(set(pieces.values())) == 1:
        # A tokenizer.json has no scores, so its converter wrote one for all. Ids rank as they do.
        pieces = {text: -ids[text] for text in pieces}
    ranked = sorted(
        (-score, -cut, text[:cut], text[cut:])
        for text, score in pieces.items()
        for cut in range(1, len(text))
        if text[:cut] in pieces and text[cut:] in pieces
    )
    return [(left, right) for _, _, left, right in ranked]


_MODELS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4}
