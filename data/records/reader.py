"""From a row of any file to a Piece, or to a message that says why it cannot be one."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from plait.configs.errors import UserError
from plait.configs.schema import DataConfig
from plait.data.files.contents import listing
from plait.data.pieces import Piece, Unfaithful, counts
from plait.data.records import fields, messages
from plait.data.records.fields import Blank, Record, Template, Unusable, field_name
from plait.data.records.forms import ANSWERS, CHATS, as_context, form_of

LABELS = ("label", "kto_tag")
KNOWN = "text; messages; prompt and completion; instruction and output; question and answer; chosen and rejected"


@dataclass
class Findings:
    """What the user should hear about the records."""

    unused: set[str] = field(default_factory=set)  # field names
    left_out: dict[str, list[Any]] = field(default_factory=dict)  # for each reason, how many and the first's origin
    labels: dict[bool, str] = field(default_factory=dict)  # the first origin of a verdict, and of any other label
    hint: str = ""

    def notes(self) -> list[str]:
        left_out = [
            f"Left out the records that {reason}: {count:,}, the first at {origin}."
            for reason, (count, origin) in self.left_out.items()
        ]
        unused = [f"Fields not used: {listing(sorted(self.unused))}"] if self.unused else []
        return left_out + unused + ([self.hint] if self.hint else [])


class RecordReader:
    """Which form a record has depends on its field names alone, so that is worked out once for them."""

    def __init__(self, config: DataConfig, findings: Findings, strict: bool) -> None:
        self.templates, self.findings, self.strict = fields.templates(config), findings, strict
        self.plans: dict[tuple[str, ...], Callable[[Record, str], Piece]] = {}

    def __call__(self, row: Any, origin: str) -> Piece | None:
        if type(row) is not dict:
            if not isinstance(row, str) and not messages.are_turns(row):
                raise UserError(f'{origin}: a record must be an object such as {{"text": "..."}}.')
            row = {"text" if isinstance(row, str) else "messages": row}
        try:
            present = row
            if None in row.values() and not self.templates[1]:  # one table may hold several forms
                present = {name: value for name, value in row.items() if value is not None}
            names = tuple(present)
            plan = self.plans.get(names) or self.plan(names, row)
            piece = plan(present, origin)
            if piece.messages:
                self.check_chat(piece)
            return piece
        except Blank as blank:
            self.findings.left_out.setdefault(str(blank), [0, origin])[0] += 1
            return None
        except Unusable as problem:
            raise UserError(f"{origin}: {problem}\n{_advice(row)}") from None

    def plan(self, given: tuple[str, ...], row: Record) -> Callable[[Record, str], Piece]:
        names = tuple(map(field_name, given))
        templates = self.templates if self.templates[1] else self.implied(set(map(field_name, row)))
        if not (form := form_of(names, *templates)):
            if whole := form_of(set(map(field_name, row)), *templates):
                raise Blank(f"have an empty {next(name for name in whole.needs if name not in names)!r}")
            wanted = [name for template in templates if template for name in template.names if name not in names]
            lacks = wanted[0] if wanted else "completion" if "prompt" in names else "text"
            raise Unusable(f"the record has no field {lacks!r}; it has {listing(list(row)) or 'none'}.")
        marks = () if templates[1] else ("weight", *(LABELS if "text" not in form.needs else ()))
        unused = set(names) - {*form.needs, *form.reads, *marks}
        self.findings.unused |= unused
        if form.needs == ("text",) and "label" in unused:
            self.findings.hint = "To teach the labels: --data.prompt '{text}' --data.completion '{label}'"
        media = [name for name in messages.MEDIA if name in unused and self.strict and not self.templates[1]]
        marked = any(name in names for name in marks)

        def fold(record: Record, origin: str) -> Piece:
            if names != given:
                record = dict(zip(names, record.values(), strict=True))
            if kind := next((name for name in media if record[name]), None):
                raise Unfaithful(f"{origin}: {messages.refuse_media(kind)}\n{_advice(record)}")
            piece = form.fold(record, origin)
            return self.weighed(piece, record, marks) if marked else piece

        if len(self.plans) > 1000:  # a file may have new names in every record
            self.plans.clear()
        self.plans[given] = fold if media or marked or names != given else form.fold
        return self.plans[given]

    def implied(self, names: set[str]) -> tuple[Template | None, Template | None]:
        """A `label` beside one field that plait does not know can only be the answer to that field."""
        others = names - {"label", "id", "text", "weight", *CHATS, *ANSWERS, *messages.MEDIA}
        if len(names) != 2 or "label" not in names or not others or {"{", "}"} & set(*others):
            return None, None
        self.findings.hint = f"The model learns to answer each {min(others)!r} with its 'label'."
        return Template(f"{{{min(others)}}}"), Template("{label}")

    def weighed(self, piece: Piece, record: Record, marks: tuple[str, ...]) -> Piece:
        """With the record's weight, which is negative if its label says that the answer is bad."""
        weight = piece.weight
        if record.get("weight", "") != "":
            weight = fields.as_weight(record["weight"]) * (weight or 1)
        label = next((name for name in marks[1:] if name in record), None)
        if label and not piece.rejected:
            good = fields.as_verdict(record[label])
            self.findings.labels.setdefault(good is not None, f"{record[label]!r:.40} in {piece.origin}")
            if len(self.findings.labels) > 1 and self.strict:
                raise Unfaithful(
                    f"{label!r} is {' and '.join(self.findings.labels.values())}, so it is not clear which answers are "
                    f"marked bad. Make each true or false, or rename the field.\n{_advice(record)}"
                )
            if good is None:
                self.findings.unused.add(label)
            elif not good:
                weight = -abs(1.0 if weight is None else weight)
                if piece.messages:  # the verdict is on the last answer
                    piece = piece._replace(messages=as_context(piece.messages[:-1]) + piece.messages[-1:])
        if weight == 0:
            raise Blank("have weight 0")
        if piece.rejected and weight:
            if weight < 0:
                raise Unusable("the weight of a pair cannot be negative. Swap 'chosen' and 'rejected' instead.")
            piece = piece._replace(rejected=piece.rejected._replace(weight=-weight))
        return piece._replace(weight=weight)

    def check_chat(self, piece: Piece) -> None:
        answered = False
        for turn in piece.messages or ():
            role = turn["role"]
            if role == "assistant":
                answered = answered or counts(turn)
            elif role not in messages.ROLES and self.strict:
                raise Unfaithful(
                    f"{piece.origin}: the role {role!r} is unknown, so plait cannot tell whether to learn its turns. "
                    "Rename it to system, user, assistant or tool."
                )
        if not answered:
            raise Blank("have no 'assistant' turn, or only ones of weight 0")
        if piece.rejected:
            self.check_chat(piece.rejected)


def _advice(record: Record) -> str:
    """The fields found, and flags that would read this record."""
    usable = [name for name, value in record.items() if isinstance(value, str) and not {"{", "}"} & set(name)]
    usable = [name for name in usable if field_name(name) not in ("id", "weight", *messages.MEDIA)]
    quoted = [shlex.quote(f"{{{field_name(name)}}}") for name in usable]
    advice = f"Its fields are {listing(list(record)) or 'none'}. The known ones are: {KNOWN}."
    if any(len(name.split()) > 3 for name in record):
        advice += "\nIf those are an example and not names, add a header row above it, such as: prompt,completion"
    if len(usable) > 1:
        advice += f"\nTo learn one field from another, add: --data.prompt {quoted[0]} --data.completion {quoted[-1]}"
    if usable:
        longest = max(range(len(usable)), key=lambda place: len(record[usable[place]]))
        advice += f"\nTo learn a field as plain text, add: --data.text {quoted[longest]}"
    return advice
