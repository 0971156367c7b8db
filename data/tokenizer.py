"""Text to ids and back, for every kind of tokenizer."""

import codecs
import json
import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, cast

import numpy as np
import tokenizers

from plait.configs.errors import UserError

END_OF_TEXT, TURN_START, TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
NONCHARACTER = "\ufdd0"  # Unicode keeps it out of interchange, so no tokenizer merges it with its neighbours
BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class UnknownText(UserError):
    """Text that a tokenizer has no ids for."""


def byte_characters() -> list[str]:
    """How byte-level tokenizers spell each byte: a printable one as itself, the others from U+0100 on."""
    spare = iter(range(256, 512))
    return [chr(byte if chr(byte).isprintable() and byte != 32 else next(spare)) for byte in range(256)]


FROM_BYTE_CHARACTERS = {ord(character): byte for byte, character in enumerate(byte_characters())}


def steps(part: Any) -> list[dict[str, Any]]:
    """A normalizer, pre-tokenizer or decoder as tokenizer.json lists it, without the cost of parsing all that."""
    if part is None:
        return []
    state = json.loads(part.__getstate__())
    return next((state[key] for key in ("normalizers", "pretokenizers", "decoders") if key in state), [state])


class Definition(str):
    """The text of a tokenizer.json. Parsing a large one takes a second, so the tokenizers that share it do so once."""

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer) -> "Definition":
        definition = cls(backend.to_str())
        definition.backend = backend
        return definition

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self)
        backend.no_padding()
        backend.no_truncation()
        return backend

    @cached_property
    def size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1


@dataclass(frozen=True)
class Tokenizer:
    kind: Literal["char", "byte", "bpe", "sentencepiece", "imported", "ids"]  # "ids" spells each id as its number
    definition: str  # the text of a tokenizer.json
    end_of_text: int | None  # goes between documents; only "ids" has none
    start: int  # stands for an empty prompt
    stops: tuple[int, ...]  # these end a sample or a turn
    bos: int | None = None  # goes before every prompt, as in Llama 2
    chat_template: str | None = None  # Jinja, as transformers renders it

    def __post_init__(self) -> None:
        if not isinstance(self.definition, Definition):
            object.__setattr__(self, "definition", Definition(self.definition))

    def to_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Tokenizer":
        return replace(cls(**values), stops=tuple(values["stops"]))

    @property
    def backend(self) -> tokenizers.Tokenizer:
        return cast(Definition, self.definition).backend

    @property
    def size(self) -> int:
        return cast(Definition, self.definition).size

    @cached_property
    def added(self) -> dict[int, tokenizers.AddedToken]:
        """The tokens that are found in a text before it is cut into words."""
        return self.backend.get_added_tokens_decoder()

    @cached_property
    def specials(self) -> dict[str, int]:
        return {token.content: id for id, token in self.added.items() if token.special}

    def spelling(self, id: int | None) -> str:
        """A token as tokenizer.json writes it."""
        return "" if id is None else self.backend.id_to_token(id) or ""

    # Encoding

    def encode(self, text: str, continued: bool = False) -> list[int]:
        """The ids of `text` and no others. A literal <|endoftext|> is the end-of-text token."""
        return self.encode_batch([text], [continued])[0].tolist()

    def encode_prompt(self, text: str) -> list[int]:
        """What the model reads before it continues `text`."""
        ids = self.encode(text)
        if not ids:
            return [self.start]
        return ids if self.bos is None or self.bos == ids[0] else [self.bos, *ids]

    def encode_batch(self, texts: Sequence[str], continued: Sequence[bool]) -> tuple[np.ndarray, np.ndarray]:
        """All the texts' ids end to end, and how many each has. Uses every core.

        A `continued` text follows other text, so it gets no space from a tokenizer that puts one first.
        """
        if self.kind in ("char", "byte", "ids"):
            joined = "".join(texts)
            self._check_alphabet(joined)
            if self.kind != "ids" and not any(special in joined for special in self.specials):
                return self._look_up(texts, joined)
        marker = self.spelling(self.end_of_text)
        if marker != END_OF_TEXT:
            texts = [text.replace(END_OF_TEXT, marker) for text in texts]
        if self._lead:
            texts = [NONCHARACTER + text if follows else text for text, follows in zip(texts, continued, strict=True)]
        ids, lengths = array("I"), []  # an array takes a list's items twice as fast as NumPy does
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        for encoding, follows in zip(encodings, continued, strict=True):
            own = encoding.ids[self._lead :] if follows and self._lead else encoding.ids
            ids.fromlist(own)
            lengths.append(len(own))
        return np.frombuffer(ids, np.int32), np.array(lengths, np.int64)

    @cached_property
    def _lead(self) -> int:
        """If a space is put before every text: the ids that NONCHARACTER makes there, taking the space. Else 0."""
        if self.kind not in ("sentencepiece", "imported"):
            return 0
        lead, word, both = (
            self.backend.encode(text, add_special_tokens=False).ids for text in (NONCHARACTER, "a", NONCHARACTER + "a")
        )
        return 0 if lead + word == both else len(lead)

    def _look_up(self, texts: Sequence[str], joined: str) -> tuple[np.ndarray, np.ndarray]:
        """With one id for each character or byte, an array lookup is far faster than the library."""
        if self.kind == "byte":
            lengths = [len(text.encode()) for text in texts]
            return np.frombuffer(joined.encode(), np.uint8).astype(np.int32), np.array(lengths, np.int64)
        return self._id_of_character.take(code_points(joined)), np.array([len(text) for text in texts], np.int64)

    @cached_property
    def _alphabet(self) -> dict[str, int]:
        return self.backend.get_vocab(with_added_tokens=False)

    @cached_property
    def _id_of_character(self) -> np.ndarray:
        """int32, by code point; -1 outside the alphabet, which the last entry is."""
        ids = {ord(piece): id for piece, id in self._alphabet.items() if len(piece) == 1}
        table = np.full(max(ids, default=0) + 2, -1, np.int32)
        table[list(ids)] = list(ids.values())
        return table

    def _check_alphabet(self, text: str) -> None:
        """The library would drop an unknown character in silence."""
        if self.kind == "ids" and (words := [word for word in text.split() if word not in self._alphabet]):
            raise UnknownText(f"This model has no tokenizer, so its text is ids below {self.size}, not {words[0]!r}.")
        if self.kind == "char":
            for special in self.specials:
                text = text.replace(special, "")
            unknown = self._id_of_character.take(code_points(text), mode="clip") < 0
            if unknown.any():
                character = text[unknown.argmax()]
                raise UnknownText(
                    f"The char tokenizer never saw {character!r} (U+{ord(character):04X}). Leave that character out, "
                    "or train with --data.tokenizer byte or bpe, which read any text."
                )

    # Decoding

    def piece(self, id: int) -> bytes:
        """The bytes that an id stands for in the middle of a text; none for a row that has no token."""
        spelling, added = self.spelling(id), self.added.get(id)
        if "ByteLevel" in self._decoding:
            return spelling.encode() if added else spelling.translate(FROM_BYTE_CHARACTERS).encode("latin-1", "replace")
        if byte := BYTE_PIECE.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        if "ByteFallback" in self._decoding and not (added and added.special):
            return spelling.replace("▁", " ").encode()
        if added or not spelling:
            return spelling.encode()
        first, both = (self.backend.decode(ids, skip_special_tokens=False) for ids in ([0], [0, id]))
        return both[len(first) :].encode()

    @cached_property
    def _decoding(self) -> set[str]:
        return {step["type"] for step in steps(self.backend.decoder)}

    @cached_property
    def pieces(self) -> list[bytes]:
        return list(map(self.piece, range(self.size)))

    @cached_property
    def byte_counts(self) -> np.ndarray:
        """int32 [size], for bits per byte. A special token counts as one byte, like the newline that it replaces."""
        counts = np.fromiter(map(len, map(self.piece, range(self.size))), np.int32)
        counts[list(self.specials.values())] = 1
        return counts

    def decoder(self, context: Iterable[int] = ()) -> Callable[[int], str]:
        """A function from each id after `context` to its text. It holds back a character until that is whole."""
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        spaced = self._lead > 0 or self.kind == "ids"
        special_ids = set(self.specials.values())
        at_start = True

        def step(id: int) -> str:
            nonlocal at_start
            piece = self.piece(id)
            if at_start and spaced:
                piece = piece.removeprefix(b" ")
            at_start = id in special_ids
            return utf8.decode(piece)

        for id in context:
            step(id)
        return step

    def continuation(self, prompt: Iterable[int], drawn: Iterable[int]) -> str:
        """The text that was drawn after `prompt`, less any stop."""
        spell = self.decoder(prompt)
        return "".join(spell(id) for id in drawn if id not in self.stops)

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(map(self.decoder(), ids))


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
