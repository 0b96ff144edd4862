"""The choice of kernels for this processor."""

import os

from loguru import logger

from text_generation_server import _kernels
from text_generation_server.utils.errors import UserError

OVERRIDE_VARIABLE = "CPU_KERNELS"


def choose_instruction_set() -> str:
    """The fastest one that passes the self-check, starting from the override if there is one."""
    names = _kernels.instruction_sets()
    forced = os.environ.get(OVERRIDE_VARIABLE)
    if forced and forced not in names:
        raise UserError(
            f"{OVERRIDE_VARIABLE} is {forced!r}, but this processor runs only {', '.join(names)}"
        )
    *fast, portable = names[names.index(forced) :] if forced else names
    for name in fast:
        kernel = _kernels.find_mismatch(name)
        if kernel is None:
            return name
        logger.warning(f"Not using the {name} kernels: {kernel} disagrees with its portable twin")
    if len(names) == 1:
        logger.warning("Using the slow portable kernels: this processor lacks AVX2 or NEON dotprod")
    return portable
