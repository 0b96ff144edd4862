"""The choice of kernels for this processor."""

import os

from loguru import logger

from text_generation_server import _kernels
from text_generation_server.utils.errors import UserError

OVERRIDE_VARIABLE = "CPU_KERNELS"


def choose_instruction_set() -> str:
    """Returns the fastest instruction set that passes the self-check, from any override down."""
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
        logger.warning(f"Not using the {name} kernels: {kernel} differs from the portable one")
    if len(names) == 1:
        logger.warning("Using the slow portable kernels: this processor lacks AVX2 or NEON dotprod")
    return portable
