"""Data sets on the Hugging Face hub. They are listed first, so that only the files to be read are fetched."""

import json
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from plait.configs.errors import UserError
from plait.data import cache
from plait.data.files.contents import File, listing

SCHEME = "hf://"
ADDRESS = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?", re.ASCII)


def files(address: str) -> list[File]:
    if not (parts := ADDRESS.fullmatch(address)):
        raise UserError(f"{address} is not of the form hf://datasets/OWNER/NAME, with an optional /GLOB after it.")
    repository, revision, glob = parts.groups()
    commit, names, configs = _index(repository, revision or "main")
    globs = [glob] if glob else _default_globs(address.rstrip("/"), configs)
    found = [
        File(
            f"hf://datasets/{repository}/{name}",
            Path(),
            () if name == glob else tuple(name.split("/")),
            partial(_download, repository, commit, name),
        )
        for name in names
        if any(_matches(name, glob) for glob in globs)
    ]
    if not found:
        raise UserError(f"{address} matches no file. The data set has {listing(names) or 'none'}.")
    return found


def _index(repository: str, revision: str) -> tuple[str, list[str], list[dict[str, Any]]]:
    """The commit, its files and its card's subsets. The last answer is kept, for when the hub cannot be reached."""
    from huggingface_hub import HfApi, RepoFile

    api = HfApi()
    kept = cache.root() / f"{cache.digest(api.endpoint, repository, revision)}.json"
    try:
        info = api.dataset_info(repository, revision=revision)
        tree = api.list_repo_tree(repository, recursive=True, revision=info.sha, repo_type="dataset")
        names = [entry.path for entry in tree if isinstance(entry, RepoFile)]
    except Exception as error:  # the hub's or the network's
        with suppress(OSError, ValueError):
            commit, names, configs = json.loads(kept.read_bytes())
            return commit, names, configs
        raise _refusal(f"the data set {repository}", error) from None
    index = str(info.sha), names, (info.card_data and info.card_data.get("configs")) or []
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(index), "ascii")
    return index


def _default_globs(address: str, configs: list[dict[str, Any]]) -> list[str]:
    """The files of the card's default subset. Other subsets often hold the same examples in another form."""
    configs = [config for config in configs if isinstance(config, dict)]
    defaults = [config for config in configs if config.get("default") or config.get("config_name") == "default"]
    if len(configs) > 1 and not defaults:
        first = _globs(configs[0])[0]
        raise UserError(
            f"{address} has several subsets: {listing([config.get('config_name') for config in configs])}. "
            f"Choose one by its files, as in --data '{address}/{first.rpartition('/')[0] or first}'"
        )
    return _globs((defaults or configs or [{}])[0])


def _globs(entry: Any) -> list[str]:
    """A card gives a glob, a list of them, or a list of splits that each have one or several."""
    if isinstance(entry, dict):
        return _globs(entry.get("data_files") or entry.get("path") or entry.get("data_dir") or "*")
    return [glob for each in entry for glob in _globs(each)] if isinstance(entry, list) else [str(entry)]


def _matches(name: str, glob: str) -> bool:
    glob = glob.removeprefix("./").rstrip("/")
    return name == glob or any(fnmatchcase(name, each) for each in (glob, glob.replace("**/", ""), glob + "/*"))


def _download(repository: str, commit: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, repo_type="dataset", revision=commit))
    except Exception as error:  # the hub's, the network's or the disk's
        raise _refusal(f"{name} of {repository}", error) from None


def _refusal(wanted: str, error: Exception) -> UserError:
    reason = str(error).strip().partition("\n")[0]
    return UserError(
        f"The Hugging Face hub did not give {wanted}: {reason}\n"
        "Check the name. A private or gated data set needs `hf auth login`."
    )
