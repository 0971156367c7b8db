"""The error that reaches users without a traceback."""

import io
import os
import sys
from collections.abc import Callable


class UserError(Exception):
    """A mistake that the user can mend. The message names the file, line or key, and the way out."""


def run_command(main: Callable[[list[str]], None], argv: list[str]) -> None:
    """Run a command with UTF-8 streams in any locale, and turn its ordinary endings into exit statuses."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        main(argv)
        sys.stdout.flush()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except MemoryError:
        print("error: out of memory. Reduce the batch, seq_len or the model.", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has had enough; Python must not flush to it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
