"""Everything that plait prints goes through here, so that a file's name or a model's text cannot drive a terminal."""

import re
import sys
from contextlib import suppress

# The control characters but tab and newline, and the surrogates that stand for the bytes of a name that is not UTF-8.
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def is_watched() -> bool:
    """Whether stderr can redraw a line. A notebook's can, although it is no terminal."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")


def say(text: str) -> None:
    """A message, on stderr."""
    with suppress(OSError):  # the terminal may have been closed, and a run has yet to save
        print(printable(text), file=sys.stderr, flush=True)


def show(text: str, end: str = "\n") -> None:
    """A result, on stdout. A pipe or a file gets it exactly."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)
