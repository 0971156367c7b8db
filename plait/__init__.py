"""plait trains and tunes small transformer language models.

run = plait.train(data="book.txt", minutes=1)
print(plait.load(run).generate("It was"))
"""

from pathlib import Path
from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = ["Model", "UserError", "load", "train"]

# A wheel holds every folder inside this package, and a checkout has them beside it. The links here show the same to
# type checkers and editors; Python does not rely on them, since Windows may check links out as plain files.
if (Path(__file__).parents[1] / "configs" / "presets" / "austen.yaml").is_file():
    __path__.insert(0, str(Path(__file__).parents[1]))

from plait.configs.errors import UserError
from plait.train import train  # from here on, `plait.train` is the function and not its module

if TYPE_CHECKING:
    from plait.api import Model, load
else:

    def __getattr__(name: str) -> object:
        """These bring NumPy with them, so they are imported at their first use."""
        if name not in __all__:
            raise AttributeError(f"module 'plait' has no attribute {name!r}")
        from plait import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
