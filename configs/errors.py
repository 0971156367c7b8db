"""The error that reaches users without a traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the file, line or key, and the way out."""
