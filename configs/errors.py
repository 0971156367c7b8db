"""The error that reaches users without a traceback."""

import io
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from plait.configs.terminal import say


class UserError(Exception):
    """A mistake that the user can mend. The message names the file, line or key, and the way out."""

    status = 2  # with which a command exits


def run_command(main: Callable[[list[str]], None], argv: list[str]) -> None:
    """Run a command with UTF-8 streams in any locale, and turn its ordinary endings into exit statuses."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the shell; a file that is opened later must not take its number
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        try:
            main(argv)
        finally:
            sys.stdout.flush()
    except UserError as error:
        fail(str(error), error.status)
    except MemoryError:
        fail("out of memory. Reduce the batch, seq_len or the model.")
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python must not try to flush it again
        if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has had enough
            sys.exit(141)
        fail(str(error))


def fail(message: str, status: int = 2) -> NoReturn:
    say(f"error: {message}")
    sys.exit(status)


def install_advice(extra: str) -> str:
    wanted = f'".[{extra}]"'  # double quotes suit Windows' shell too
    return f"Install plait with its extra `{extra}`: in a clone, pipx install --force {wanted} or pip install {wanted}"
