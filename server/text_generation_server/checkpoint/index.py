"""Chooses among several sets of weights in one repository, by its index.

Uploading a model again with another number of shards leaves the older files in place. An index is
followed only then, and only if every file that it names is one of the repository's weights files.
"""

from collections.abc import Collection
from pathlib import Path

from loguru import logger

from text_generation_server.checkpoint import files
from text_generation_server.checkpoint.config import Config
from text_generation_server.utils.errors import UserError


def unindexed_weights(directory: Path, names: Collection[str]) -> set[str]:
    """The weights files among `names` that a valid index in `directory` leaves out."""
    index = files.index_file(names)
    if index is None:
        return set()
    try:
        weight_map = Config.read(directory / index).section("weight_map")
        indexed = set(map(weight_map.text, weight_map.values)) if weight_map else set()
    except UserError as error:
        logger.debug(f"The index is not used: {error}")
        return set()
    weights = set(files.weight_files(names))
    return weights - indexed if indexed and indexed <= weights else set()


def current_names(directory: Path, names: Collection[str]) -> set[str]:
    """`names` without the older weights, which a warning lists."""
    if older := unindexed_weights(directory, names):
        logger.warning(
            f"Ignoring {files.some_of(sorted(older))}, which {files.index_file(names)} does not "
            "list; to serve those weights instead, remove the index and the files that it lists"
        )
    return set(names) - older
