"""Where plait keeps what it can make again, under names that change with the code that made it."""

import hashlib
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

import platformdirs


def cache_folder(kind: str) -> Path:
    return platformdirs.user_cache_path("plait") / kind


def source_digest(packages: Iterable[str], *others: object) -> str:
    """Of the packages' own Python files, not their subpackages', and of whatever else a result depends on."""
    sources = [path.read_bytes() for name in packages for path in sorted(Path(str(files(name))).glob("*.py"))]
    return hashlib.sha256(b"".join(sources) + repr(others).encode()).hexdigest()[:20]
