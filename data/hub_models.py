"""The files of a model on the Hugging Face hub, through the hub's own cache."""

import re
from contextlib import suppress
from pathlib import Path

from plait.configs.errors import UserError

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
ESSENTIAL = ("tokenizer_config.json", "model*.safetensors")  # a cache that lacks one that is asked for is not whole
LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """A folder, named after its commit, with the repository's files that match. If all are cached, it asks no one."""
    if not HUB_ID.fullmatch(name) or name.endswith((".json", ".model", ".safetensors")):
        raise UserError(f"There is no file or folder {name}.")
    from huggingface_hub import errors, snapshot_download

    if is_listed(name, revision):  # without the list, whatever another program left in the cache would pass for all
        with suppress(OSError, ValueError):
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=True))
    try:
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
        lacking = [pattern for pattern in ESSENTIAL if pattern in patterns and not any(folder.glob(pattern))]
        if lacking and not is_listed(name, folder.name):  # the hub is out of reach, and this is the cache as it was
            raise OSError(f"its cache on this machine lacks {lacking[0]}")
        return folder
    except errors.GatedRepoError:
        raise UserError(
            f"{name} is a gated model. Ask for access on its page on the Hugging Face hub, then {LOG_IN}."
        ) from None
    except errors.RepositoryNotFoundError:
        raise UserError(
            f"There is no file or folder {name}, and the Hugging Face hub shows no model of that name. "
            f"Check the spelling; if the model is private or gated, {LOG_IN}."
        ) from None
    except Exception as error:  # the hub's, the network's or the disk's
        reason = str(error).strip().partition("\n")[0].removesuffix(".")
        raise UserError(
            f"There is no file or folder {name}, and the Hugging Face hub did not give it: {reason}.\n"
            f"Check the connection and HF_HUB_OFFLINE; for a gated model, {LOG_IN}. "
            f"Or run `hf download {name} --local-dir FOLDER` elsewhere, and give that folder."
        ) from None


def is_listed(name: str, revision: str | None) -> bool:
    """Whether the cache has the repository's list of files."""
    from huggingface_hub import errors, get_cached_repo_tree

    with suppress(errors.CachedRepoTreeNotFoundError, OSError, ValueError):
        return bool(get_cached_repo_tree(name, revision=revision))
    return False


def cached_file(name: str, file: str) -> Path | None:
    """It asks no one."""
    if not HUB_ID.fullmatch(name):
        return None
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError):
        if isinstance(found := try_to_load_from_cache(name, file), str):
            return Path(found)
    return None
