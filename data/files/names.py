"""What a file's name says: that it is no data, or which part of a data set it holds."""

import re
from typing import Literal, TypeAlias

from plait.data.files.contents import File

PartName: TypeAlias = Literal["train", "valid", "test"]

ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying)(?!.*\.(jsonl?|[ct]sv|parquet)$)([_.-].*)?"
    r"|(notice|changelog|citation|contributing|authors|datasheet|dataset_card)(\.(md|rst|cff|bib))?"
    r"|(.*\.)?modelfile|(md5|sha\d+)sums(\.txt)?|.*\.(md5|sha\d+|lock)|desktop\.ini"
    r"|dataset_(infos?|dict)\.json|state\.json|(dataset-)?metadata\.(json|ya?ml)"
    r"|(tokenizer|tokenizer_config|special_tokens_map|generation_config)\.json|chat_template\.jinja"
)
SELDOM_DATA = re.compile(r".*\.(log(\.\d+)?|out|err|x?html?|css|svg|bak|orig|tmp)|.*~|log\.txt|metadata\.(jsonl|csv)")
SCRIPTS = (".py", ".ipynb", ".sh", ".bat", ".ps1", ".yaml", ".yml", ".toml", ".ini", ".cfg")
PROSE = (".txt", ".md", ".text", ".raw", ".tokens", "")

PARTS: dict[str, PartName] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "valid"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
PART_WORD = re.compile(rf"(?<![^\W\d_])({'|'.join(PARTS)})(?![^\W\d_])")
ONLY_PART = re.compile(rf"({'|'.join(PARTS)})(set|[_.-]?data|[_.-]set)?[\d_.-]*(of[\d_.-]+)?")


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "__pycache__")


def uncompressed_name(file: File) -> str:
    return file.stem + file.suffix


def parts(files: list[File]) -> list[PartName | None]:
    """The part that each file holds. A title such as 'the acid test.txt' names none."""
    names = {uncompressed_name(file) for file in files}
    training = {PART_WORD.sub("*", name) for name in names if "train" in map(PARTS.get, PART_WORD.findall(name))}
    others = {PART_WORD.sub("*", name) for name in names if "train" not in map(PARTS.get, PART_WORD.findall(name))}
    twins = training & others  # wiki.train.txt and wiki.test.txt
    has_train_folder = any(PARTS.get(folder.lower()) == "train" for file in files for folder in file.within[:-1])

    def part(file: File) -> PartName | None:
        if only := ONLY_PART.fullmatch(file.stem):
            return PARTS[only[1]]
        folders = [PARTS[folder] for folder in map(str.lower, file.within[:-1]) if folder in PARTS]
        if folders and (has_train_folder or file.format != "text" or file.suffix in PROSE):  # code has folders of tests
            return folders[-1]
        words = [PARTS[word] for word in PART_WORD.findall(file.stem)]
        if words and (file.format != "text" or PART_WORD.sub("*", uncompressed_name(file)) in twins):
            return words[-1]
        return None

    return [part(file) for file in files]
