"""plait trains and tunes small transformer language models."""

from pathlib import Path

__version__ = "0.1.0"

# A wheel holds every folder inside this package, and a checkout has them beside it. The links here show the same to
# type checkers and editors; Python does not rely on them, since Windows may check links out as plain files.
if (Path(__file__).parents[1] / "configs" / "presets" / "austen.yaml").is_file():
    __path__.insert(0, str(Path(__file__).parents[1]))
