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
import xxhash

from plait.configs.errors import UserError

INDEX = "index.json"
KEPT_FOR = 30 * 24 * 3600  # seconds after its last use
LARGE = 1 << 28  # bytes; a larger file is read for its digest or checksum only once it has been touched


def root() -> Path:
    return platformdirs.user_cache_path("plait") / "data"


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def stamp(path: Path) -> list[int]:
    """It changes whenever the file is written, even if the old content and date are put back."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def file_digest(path: Path) -> str:
    """Its SHA-256."""

    def read(_: Path | None = None) -> str:
        try:
            return _hashed(path, "sha256")
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}") from None

    if path.stat().st_size < LARGE:
        return read()
    return cached(["digest", str(path.resolve()), stamp(path)], read)[0]


def cached(key: object, build: Callable[[Path], Any]) -> tuple[Any, Path]:
    """What `build` returns (as JSON), and the folder that it filled. Of processes that ask at once, one builds."""
    folder = root() / digest(_code_version(), key)
    try:
        entry = _intact(folder) or _build_once(folder, build)
    except OSError as error:
        move = "" if os.name == "nt" else ", or move it with XDG_CACHE_HOME"
        raise UserError(f"Cannot use the data cache {root()}: {error.strerror}. Make room there{move}.") from None
    with suppress(OSError):
        os.utime(folder)
    return entry["result"], folder


def _intact(folder: Path) -> dict[str, Any] | None:
    """The index is written last. Its first line is the checksum of the rest, which holds those of the files."""
    with suppress(OSError):
        checksum, _, text = (folder / INDEX).read_bytes().partition(b"\n")
        if checksum == xxhash.xxh3_64_hexdigest(text).encode():
            entry = json.loads(text)
            if all(_unharmed(folder / name, *noted) for name, noted in entry["files"].items()):
                return entry
    return None


def _unharmed(path: Path, written: list[int], checksum: str) -> bool:
    return (written[0] >= LARGE and stamp(path) == written) or _hashed(path, xxhash.xxh3_64) == checksum


def _hashed(path: Path, algorithm: Any) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def _build_once(folder: Path, build: Callable[[Path], Any]) -> dict[str, Any]:
    from filelock import FileLock

    root().mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if entry := _intact(folder):
            return entry
        _evict()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        try:
            result = build(folder)
            files = {path.name: (stamp(path), _hashed(path, xxhash.xxh3_64)) for path in folder.iterdir()}
            text = json.dumps({"result": result, "files": files}).encode()
            (folder / INDEX).write_bytes(xxhash.xxh3_64_hexdigest(text).encode() + b"\n" + text)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    return json.loads(text)


def _evict() -> None:
    oldest = time.time() - KEPT_FOR
    for entry in os.scandir(root()):
        with suppress(OSError):
            if entry.stat().st_mtime < oldest and entry.is_dir():
                shutil.rmtree(entry)
                Path(entry).with_suffix(".lock").unlink()


@cache
def _code_version() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return digest(hashlib.sha256(sources).hexdigest(), tokenizers.__version__)
