"""`plait.load`, and the model that it returns. The commands sample, chat and eval go through it too."""

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias, overload

from plait.configs.errors import UserError
from plait.configs.options import EvalOptions, Sampling
from plait.configs.schema import Hardware
from plait.data.tokenizer import Tokenizer
from plait.formats.checkpoint import Checkpoint
from plait.formats.loading import load_weights, open_model
from plait.model.decoder import Decoder
from plait.model.generation import Generator, complete
from plait.training.hardware.devices import choose_device

AnyPath: TypeAlias = str | os.PathLike[str]


def load(model: AnyPath, *, device: str = "auto", precision: str = "auto", threads: int | None = None) -> "Model":
    """Open a run folder, a checkpoint, a Hugging Face or PEFT folder, or a hub id. A mistake raises UserError."""
    hardware = Hardware.build({"device": device, "precision": precision, "threads": threads})
    return Model(open_model(os.fspath(model)), hardware)


class Model:
    """A trained model on a device. Its memory is given back when the last reference to it goes."""

    def __init__(self, checkpoint: Checkpoint, hardware: Hardware) -> None:
        self.checkpoint, self.hardware, self.ops = checkpoint, hardware, choose_device(**hardware.hardware())
        self.weights = load_weights(checkpoint, self.ops)

    def __repr__(self) -> str:
        return f"<plait.Model {self.describe()}>"

    def describe(self) -> str:
        return f"{self.checkpoint.describe()}, on {self.ops.device} in {self.ops.precision}"

    @overload
    def generate(self, prompt: str = "", **sampling: float | None) -> str: ...

    @overload
    def generate(self, prompt: list[str], **sampling: float | None) -> list[str]: ...

    def generate(self, prompt: str | list[str] = "", **sampling: float | None) -> str | list[str]:
        """The continuation alone. A list of prompts is decoded side by side, and gives a list.

        `sampling` takes `tokens` (256), `temperature` (0.8), `top_k`, `top_p` and `seed`, as `plait sample` does.
        """
        settings, tokenizer = Sampling.build(sampling), self.checkpoint.tokenizer
        prompts = [tokenizer.encode_prompt(text) for text in ([prompt] if isinstance(prompt, str) else prompt)]
        texts = [""] * len(prompts)
        with self.working():
            for number, ids in complete(self.weights, tokenizer, self.checkpoint.vocabulary, settings, prompts):
                texts[number] = tokenizer.continuation(prompts[number], ids)
        return texts[0] if isinstance(prompt, str) else texts

    def chat(self, messages: str | Sequence[Mapping[str, Any]], **sampling: float | None) -> str:
        """The reply to a user's message, or to a list of `{"role": ..., "content": ...}`. It remembers nothing.

        `sampling` is as for `generate`.
        """
        from plait.data.chat import encode_chat, for_chat

        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        if not turns or not all(isinstance(turn, Mapping) and "role" in turn for turn in turns):
            raise UserError('A chat is a string, or a list of messages such as {"role": "user", "content": "Hello"}.')
        settings, tokenizer = Sampling.build(sampling), for_chat(self.checkpoint.tokenizer)
        prompt, context = encode_chat(tokenizer, list(map(dict, turns))), self.checkpoint.config.model.context
        if len(prompt) > context:
            raise UserError(f"This chat makes {len(prompt):,} tokens, and the model's context holds {context:,}.")
        with self.working():
            return "".join(self.generator(settings, len(prompt) + settings.tokens, tokenizer=tokenizer).stream(prompt))

    def evaluate(
        self,
        *files: AnyPath | Sequence[AnyPath],
        seq_len: int | None = None,
        per_token: bool = False,
        generate: bool = False,
        data: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The dict of `plait eval --json`, for `files` or else for the run's held-out data.

        Files are read as the run's data was, but for the keys in `data`, such as `{"text": "{title}: {body}"}`.
        With `generate`, it also answers each record's prompt, as `eval --generate` does.
        """
        from plait.configs.loader import from_python
        from plait.training.scoring import texts

        lists = [[each] if isinstance(each, str | os.PathLike) else each for each in files]
        names = [os.fspath(name) for each in lists for name in each]
        checkpoint, window = self.checkpoint, EvalOptions.build({"seq_len": seq_len}).seq_len
        reading = checkpoint.config.changed(from_python(data or {}, "data.")).data
        exact = Hardware.build(self.hardware.for_scoring())
        model = self if exact == self.hardware else Model(checkpoint, exact)
        with model.working():
            return texts.score(checkpoint, model.weights, names, reading, window, per_token, generate)

    def export(
        self, out: AnyPath, *, format: str | None = None, dtype: str = "f32", adapter: bool = False, force: bool = False
    ) -> Path:
        """Write a Hugging Face folder, or a `.gguf` or `.bin` file, as `plait export` does. Returns where it is."""
        from plait.formats.export import export

        return export(self.checkpoint, Path(out).expanduser(), format, dtype, force, adapter)[0]

    def generator(
        self, settings: Sampling, window: int, batch: int = 1, tokenizer: Tokenizer | None = None
    ) -> Generator:
        """For drawing token by token, with a cache of `window` tokens for each of `batch` sequences."""
        decoder = Decoder(self.weights, batch, window)
        return Generator(decoder, tokenizer or self.checkpoint.tokenizer, self.checkpoint.vocabulary, settings)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Leaves no thread running, and no cache or recorded pass behind."""
        try:
            yield
        finally:
            gc.collect()
            self.ops.release()
