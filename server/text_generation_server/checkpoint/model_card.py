"""Reads the metadata of a repository's README.md."""

from pathlib import Path

from loguru import logger

from text_generation_server.checkpoint.files import MODEL_CARD


def pipeline_tag(directory: Path) -> str | None:
    if not (path := directory / MODEL_CARD).is_file():
        return None
    from huggingface_hub import metadata_load  # Slow to import.

    try:
        tag = (metadata_load(path) or {}).get("pipeline_tag")
    except Exception as error:  # A broken card must not stop the model from loading.
        logger.warning(f"Ignoring the metadata in {path}: {' '.join(str(error).split())}")
        return None
    return tag if isinstance(tag, str) else None
