"""A zip archive as a folder."""

import lzma
import shutil
import zipfile
import zlib
from pathlib import Path

from plait.configs.errors import UserError
from plait.data import cache
from plait.data.files.contents import File, expands_too_far, largest_expansion

DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)  # and a password


def members(archive: File) -> list[File]:
    """They are unpacked into the cache under numbers, so that no name in the archive decides where anything goes."""

    def unpack(folder: Path) -> list[str]:
        try:
            with zipfile.ZipFile(archive.path) as opened:
                found = [member for member in opened.infolist() if not member.is_dir()]
                if sum(member.file_size for member in found) > largest_expansion(archive):  # zipfile reads no more
                    raise expands_too_far(archive)
                for number, member in enumerate(found):
                    with opened.open(member) as source, (folder / str(number)).open("wb") as target:
                        shutil.copyfileobj(source, target)
        except DAMAGE as error:
            raise UserError(f"Cannot read {archive}: {error}") from None
        return [member.filename.replace("\\", "/") for member in found]

    names, folder = cache.cached(["archive", cache.file_digest(archive.path)], unpack)
    return [
        File(f"{archive.name}/{name}", folder / str(number), (*archive.within, *name.split("/")))
        for number, name in enumerate(names)
    ]
