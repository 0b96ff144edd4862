"""The error that is shown to people without a traceback."""


class UserError(Exception):
    """A fault in the input or the settings. The message is one line with the cause and remedy."""
