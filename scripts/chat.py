'''Talk to a model. A line is a message, and so are several lines between """ and """.
/new forgets the conversation, Ctrl-C cuts a reply short, and /quit or Ctrl-D leaves.'''

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

from plait.configs.errors import UserError
from plait.configs.options import ChatOptions, model_parser
from plait.configs.terminal import say, show

TYPICAL_MESSAGE = 64  # tokens
QUOTES = '"""'


def main(argv: list[str]) -> None:
    parser = model_parser("chat", __doc__, ChatOptions)
    parser.add_argument("--json", action="store_true", help="print each reply and its timings as an object on one line")
    arguments = parser.parse_args(argv)
    options = ChatOptions.build(arguments.values)

    from plait.api import load
    from plait.data.chat import for_chat
    from plait.model.conversation import Conversation

    model = load(arguments.model, **options.hardware())
    say(f"Loaded {model.describe()}")
    generator = model.generator(options, options.seq_len, tokenizer=for_chat(model.checkpoint.tokenizer))
    conversation = Conversation(generator, options.system)
    if model.checkpoint.tokenizer.chat_template is None:
        say("This model has no chat template, so it may never have seen a chat. Try `plait sample`.")
    if arguments.json:
        generator.decoder.warm_up(TYPICAL_MESSAGE)
    for message in messages():
        if message == "/quit":
            break
        if message == "/new":
            conversation.forget()
            continue
        try:
            if arguments.json:
                reply = {"text": "".join(conversation.reply(message)), "prompt_ids": conversation.prompt}
                show(json.dumps(reply | vars(generator.timings)), end="")
            else:
                for text in conversation.reply(message):
                    show(text, end="")
        except (KeyboardInterrupt, UserError) as error:
            if not sys.stdin.isatty():
                raise
            say(str(error))  # a person can try again
        show("")


def messages() -> Iterator[str]:
    """Those of stdin that are not blank."""
    sys.stdin.reconfigure(encoding="utf-8", errors="replace", newline=None)  # type: ignore[union-attr]
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        say(__doc__)
        with suppress(ImportError):  # it gives input() editing and history; Windows has those without it
            import_module("readline").parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
    with suppress(EOFError):
        while True:
            message = input("\n> " if interactive else "").removeprefix("\ufeff").lstrip()
            if message.startswith(QUOTES):
                lines = [message.removeprefix(QUOTES)]
                with suppress(EOFError):
                    while not lines[-1].rstrip().endswith(QUOTES):
                        lines.append(input("  " if interactive else ""))
                message = "\n".join(lines).rstrip().removesuffix(QUOTES)
            if message.strip():
                yield message.strip()
