"""Results kept in the user's cache folder, under a digest of everything that they depend on."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs
import tokenizers

from plait.configs.errors import UserError

INDEX = "index.json"
KEPT_FOR = 30 * 24 * 3600  # seconds after its last use
LARGE = 1 << 28  # bytes; the digest of a larger file is itself cached, until the file is touched


def root() -> Path:
    return platformdirs.user_cache_path("plait") / "data"


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    def read(_: Path | None = None) -> str:
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}") from None

    status = path.stat()
    if status.st_size < LARGE:
        return read()
    return cached(["digest", str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns], read)[0]


def cached(key: object, build: Callable[[Path], Any]) -> tuple[Any, Path]:
    """What `build` returns (as JSON), and the folder that it filled. Of processes that ask at once, one builds."""
    folder = root() / digest(_code_version(), key)
    try:
        entry = _finished(folder) or _build_once(folder, build)
    except OSError as error:
        raise UserError(
            f"Cannot use the data cache {root()}: {error.strerror}. Make room there, or move it with XDG_CACHE_HOME."
        ) from None
    with suppress(OSError):
        os.utime(folder)
    return entry["result"], folder


def _finished(folder: Path) -> dict[str, Any] | None:
    """The index is written last and lists the files' sizes, so whatever a crash left behind is noticed."""
    with suppress(OSError, ValueError):
        entry = json.loads((folder / INDEX).read_bytes())
        if entry["sizes"] == _sizes(folder):
            return entry
    return None


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.name != INDEX}


def _build_once(folder: Path, build: Callable[[Path], Any]) -> dict[str, Any]:
    from filelock import FileLock

    root().mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if entry := _finished(folder):
            return entry
        _evict()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        try:
            index = json.dumps({"result": build(folder), "sizes": _sizes(folder)})
            (folder / INDEX).write_text(index, "ascii")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    return json.loads(index)


def _evict() -> None:
    oldest = time.time() - KEPT_FOR
    for entry in os.scandir(root()):
        with suppress(OSError):
            if entry.stat().st_mtime < oldest and entry.is_dir():
                shutil.rmtree(entry)
                Path(entry).with_suffix(".lock").unlink()


@cache
def _code_version() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return digest(hashlib.sha256(sources).hexdigest(), tokenizers.__version__)
