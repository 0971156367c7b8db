import json
import lzma
from functools import cache

import numpy as np

from plait.configs.schema import DataConfig
from plait.data import corpus, documents
from plait.data.files.contents import File
from plait.data.files.finding import CORPORA


@cache
def prose(characters=60_000):
    with lzma.open(CORPORA / "austen.txt.xz", "rt", encoding="utf-8") as file:
        return file.read(characters)


def save(path, content):
    """Bytes and text as they are, and a list as JSON Lines."""
    if isinstance(content, list):
        content = "".join(json.dumps(record) + "\n" for record in content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def config(path, **keys):
    paths = [str(each) for each in (path if isinstance(path, list) else [path])]
    return DataConfig(path=paths, **{"tokenizer": "byte", "val_fraction": 0} | keys)


def prepare(path, **keys):
    return corpus.prepare(config(path, **keys))


def pieces(path, **keys):
    return list(documents.read([File(str(path), path)], config(path, **keys)))


def ids(split):
    return np.concatenate(split.shards).tolist() if hasattr(split, "shards") else split.ids.tolist()


def text(prepared, split="train"):
    return prepared.tokenizer.decode(ids(getattr(prepared, split)))


def counted(prepared):
    """The training tokens that the loss counts, as text."""
    return prepared.tokenizer.decode(prepared.train.ids[prepared.train.weights != 0].tolist())


def turn(role, content="", **others):
    return {"role": role, "content": content, **others}
