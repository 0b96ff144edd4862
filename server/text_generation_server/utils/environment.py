"""Settings that are given as environment variables."""

import os

from text_generation_server.utils.errors import UserError


def is_set_to(variable: str, override: str) -> bool:
    """Whether a variable that is `auto` by default has its one other value."""
    setting = os.environ.get(variable) or "auto"
    if setting not in ("auto", override):
        raise UserError(f"{variable} is {setting!r}; set it to auto or {override}")
    return setting == override
