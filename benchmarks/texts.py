"""Real text as SmolLM2's token ids."""

from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from benchmarks import models
from benchmarks.commands import BenchmarkError

# This is enough for the longest context, and tokenizing a whole corpus would take seconds.
_MAX_CHARACTERS = 200_000


def token_ids(path: Path | None, at_least: int) -> list[int]:
    """The start of the file, or else of the language reference that comes with Python."""
    try:
        text = path.read_text(encoding="utf-8") if path else "\n".join(topics.values())
    except UnicodeDecodeError as error:
        raise BenchmarkError(f"{path} is not UTF-8 text: {error}") from None
    folder = models.dense_checkpoint(models.Model.SMALL)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids: list[int] = tokenizer.encode(text[:_MAX_CHARACTERS]).ids
    if len(ids) < at_least:
        raise BenchmarkError(f"{path} has {len(ids)} tokens; give it {at_least} or more")
    return ids
