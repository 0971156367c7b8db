"""The list of what a run read: in full for its folder, and in brief for the terminal."""

from collections import Counter, defaultdict
from typing import Any, TypeAlias

from plait.data.files.contents import File, listing, shortened
from plait.data.files.finding import Selection

Entry: TypeAlias = dict[str, Any]  # path and part; then bytes and sha256, or the reason why it is left out


def entries(selection: Selection, digests: dict[File, str]) -> list[Entry]:
    read = [
        {"path": file.name, "part": part, "bytes": file.path.stat().st_size, "sha256": digests[file]}
        for part, files in (("train", selection.train), ("held_out", selection.held_out))
        for file in files
    ]
    return read + [{"path": name, "part": "left_out", "reason": reason} for name, reason in selection.left_out.items()]


def notes(selection: Selection) -> list[str]:
    by_reason = defaultdict(list)
    for name, reason in selection.left_out.items():
        by_reason[reason].append(shortened(name))
    return [
        f"Read: {listing(selection.train)}",
        *([f"Held out: {listing(selection.held_out)}"] if selection.held_out else []),
        *(f"Left out ({reason}): {listing(names)}" for reason, names in by_reason.items()),
    ]


def differences(before: list[Entry], now: list[Entry]) -> str:
    """In words, or nothing. A file that has only moved is the same."""
    before, now = ([entry for entry in side if "sha256" in entry] for side in (before, now))
    old, new = ([(entry["part"], entry["sha256"]) for entry in side] for side in (before, now))
    if old == new:
        return ""
    lost, gained = Counter(old) - Counter(new), Counter(new) - Counter(old)
    gone = dict.fromkeys(entry["path"] for entry, content in zip(before, old, strict=True) if content in lost)
    come = dict.fromkeys(entry["path"] for entry, content in zip(now, new, strict=True) if content in gained)
    kinds = {
        "changed": [path for path in come if path in gone],
        "new": [path for path in come if path not in gone],
        "missing": [path for path in gone if path not in come],
    }
    found = [f"{kind}: {listing(list(map(shortened, paths)))}" for kind, paths in kinds.items() if paths]
    return "; ".join(found) or "the files come in another order"
