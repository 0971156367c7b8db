"""A chat, rendered with the template that training uses. The decoder reads only what each turn adds."""

from collections.abc import Iterator

from plait.configs.errors import UserError
from plait.data.chat import encode_chat
from plait.model.generation import Generator, Timings


class Conversation:
    def __init__(self, generator: Generator, system: str = "") -> None:
        self.generator = generator
        self.opening = [{"role": "system", "content": system}] if system else []
        self.turns: list[dict[str, str]] = []  # the user's and the assistant's, alternating
        self.prompt: list[int] = []  # of the latest reply
        self.replies = 0

    def forget(self) -> None:
        self.turns = []

    def reply(self, message: str) -> Iterator[str]:
        """The answer's text as it is drawn. If it is cut short, the conversation keeps what there was."""
        question, answer = {"role": "user", "content": message}, {"role": "assistant", "content": ""}
        self.prompt, self.generator.timings = self._prompt(question), Timings()
        self.turns += [question, answer]
        self.replies += 1
        for text in self.generator.stream(self.prompt, lane=self.replies - 1):
            answer["content"] += text
            yield text

    def _prompt(self, question: dict[str, str]) -> list[int]:
        """The conversation up to the answer, less its oldest exchanges if the answer would have no room."""
        window = self.generator.decoder.window

        def encoded(turns: list[dict[str, str]]) -> list[int]:
            return encode_chat(self.generator.tokenizer, [*self.opening, *turns, question])

        if (alone := len(encoded([]))) > window:
            limit = "the model's context" if window == self.generator.decoder.weights.config.context else "--seq-len"
            raise UserError(f"That message makes {alone:,} tokens, and {limit} holds {window:,}.")
        prompt = encoded(self.turns)
        if len(prompt) > window - min(self.generator.settings.tokens, window // 4):
            # Forgetting empties the cache, so forget enough to last several turns.
            while self.turns and len(prompt) > window // 2:
                del self.turns[:2]
                prompt = encoded(self.turns)
        return prompt
