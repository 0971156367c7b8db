"""Writing files so that a crash or a full disk leaves either the old contents or the new."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from plait.configs.errors import UserError

PATIENCE = 5.0  # seconds, for a virus scanner or another brief reader to close a file on Windows


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that becomes `path` once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.partial")  # a fixed name, so that the next save reuses what a kill left
    with reported(path):
        file = partial.open("wb")
        try:
            with file:
                yield file
            _flush(partial)
            _rename(partial, path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def staging(folder: Path, purpose: Path) -> Iterator[Path]:
    """An empty folder whose files move into `folder` once all of them are whole and on the disk.

    An error names `purpose`.
    """
    with reported(purpose):
        existing = next(parent for parent in (folder, *folder.absolute().parents) if parent.exists())
        scratch = Path(tempfile.mkdtemp(prefix=".plait-export-", dir=existing))
        try:
            stage = scratch / "files"  # with the user's usual permissions, which `scratch` lacks
            stage.mkdir()
            yield stage
            files = sorted(stage.iterdir())
            for file in files:
                _flush(file)
            if folder.exists():
                for file in files:
                    _rename(file, folder / file.name)
            else:
                folder.parent.mkdir(parents=True, exist_ok=True)
                _flush_folder(stage)
                _rename(stage, folder)
        finally:
            shutil.rmtree(scratch)


@contextmanager
def reported(path: Path) -> Iterator[None]:
    """Turns the system's refusal to write, such as a full disk, into a message."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Could not write {path}: {error.strerror or error}. What was there is unchanged.") from None


def _rename(source: Path, target: Path) -> None:
    if sys.platform == "win32":
        _replace_on_windows(source, target)
    else:
        source.replace(target)
    _flush_folder(target.parent)


def _replace_on_windows(source: Path, target: Path) -> None:
    """Windows replaces no open file. One that is open as plait opens models can still be renamed and deleted."""
    deadline = time.monotonic() + PATIENCE
    while True:
        with suppress(PermissionError):
            source.replace(target)
            return
        try:
            _swap(source, target)
            return
        except PermissionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def _swap(source: Path, target: Path) -> None:
    if not target.is_file():
        source.replace(target)
        return
    old = target.rename(
        target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    )  # a name stays taken until its readers are done
    try:
        source.replace(target)
    except BaseException:
        old.replace(target)
        raise
    with suppress(OSError):
        old.unlink()


def _flush(file: Path) -> None:
    with file.open("r+b") as opened:
        os.fsync(opened.fileno())
        if sys.platform == "darwin":  # there fsync stops at the drive's own cache
            import fcntl

            with suppress(OSError):  # not every file system has it
                fcntl.fcntl(opened, fcntl.F_FULLFSYNC)


def _flush_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows cannot open a folder, and some network mounts cannot flush one
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
