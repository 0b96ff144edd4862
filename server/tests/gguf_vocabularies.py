"""Tokenizers as the metadata that llama.cpp's converter makes of them."""

import gguf
import sentencepiece
from gguf import TokenType

from tokenizer_files import sentencepiece_model


def _prefixed(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def byte_level_metadata(directory, source, pre, **keys):
    """`source` is a `Tokenizer`, which is saved in `directory` for the `gguf` package to read."""
    source.save(str(directory / "tokenizer.json"))
    added = source.get_added_tokens_decoder()
    ids = range(source.get_vocab_size())
    kinds = {True: TokenType.CONTROL, False: TokenType.USER_DEFINED}
    types = [kinds[added[it].special] if it in added else TokenType.NORMAL for it in ids]
    return _prefixed(
        model="gpt2",
        pre=pre,
        tokens=[source.id_to_token(it) for it in ids],
        token_type=list(map(int, types)),
        merges=gguf.SpecialVocab(directory, load_merges=True).merges,
        **keys,
    )


def sentencepiece_source():
    return sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())


def sentencepiece_metadata(**keys):
    source = sentencepiece_source()
    ids = range(source.vocab_size())
    tests = {
        TokenType.UNKNOWN: source.is_unknown,
        TokenType.CONTROL: source.is_control,
        TokenType.BYTE: source.is_byte,
        TokenType.NORMAL: lambda _: True,
    }
    return changed(
        _prefixed(
            model="llama",
            pre="default",
            tokens=[source.id_to_piece(it) for it in ids],
            scores=[source.get_score(it) for it in ids],
            token_type=[next(int(kind) for kind in tests if tests[kind](it)) for it in ids],
        ),
        **keys,
    )


def changed(metadata, **keys):
    """The keys are those under `tokenizer.ggml`, and None removes one."""
    return {key: it for key, it in (metadata | _prefixed(**keys)).items() if it is not None}


def with_tokens(metadata, types_by_text):
    """More tokens, after the last."""
    more = _prefixed(
        tokens=list(types_by_text),
        token_type=list(map(int, types_by_text.values())),
        scores=[-1000.0] * len(types_by_text),
    )
    return {key: value + more[key] if key in more else value for key, value in metadata.items()}
