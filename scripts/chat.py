"""Talk to a model, one line a message. /new forgets the conversation, Ctrl-C cuts a reply short, and Ctrl-D leaves."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

from plait.configs.errors import UserError
from plait.configs.options import ChatOptions, model_parser

TYPICAL_MESSAGE = 64  # tokens


def main(argv: list[str]) -> None:
    parser = model_parser("chat", __doc__, ChatOptions)
    parser.add_argument("--json", action="store_true", help="print each reply and its timings as an object on one line")
    arguments = parser.parse_args(argv)
    options = ChatOptions.build(arguments.values)

    from plait.data.chat import for_chat
    from plait.formats.loading import open_model
    from plait.model.conversation import Conversation
    from plait.model.decoder import Decoder
    from plait.model.generation import Generator
    from plait.scripts.loading import load

    checkpoint = open_model(arguments.model)
    tokenizer = for_chat(checkpoint.tokenizer)
    decoder = Decoder(load(checkpoint, options), batch=1, window=options.seq_len)
    conversation = Conversation(Generator(decoder, tokenizer, checkpoint.vocabulary, options), options.system)
    if checkpoint.tokenizer.chat_template is None:
        print("This model has no chat template, so it may never have seen a chat. Try `plait sample`.", file=sys.stderr)
    if arguments.json:
        decoder.warm_up(TYPICAL_MESSAGE)
    for message in messages():
        if message == "/new":
            conversation.forget()
            continue
        try:
            if arguments.json:
                reply = {"text": "".join(conversation.reply(message)), "prompt_ids": conversation.prompt}
                print(json.dumps(reply | vars(conversation.generator.timings)), end="")
            else:
                for text in conversation.reply(message):
                    print(text, end="", flush=True)
        except (KeyboardInterrupt, UserError) as error:
            if not sys.stdin.isatty():
                raise
            print(error, end="", file=sys.stderr)  # a person can try again
        print(flush=True)


def messages() -> Iterator[str]:
    """The lines of stdin that are not blank."""
    sys.stdin.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        print(__doc__, file=sys.stderr)
        with suppress(ImportError):  # it gives input() editing and history; Windows has those without it
            import_module("readline")
    with suppress(EOFError):
        while True:
            if message := input("\n> " if interactive else "").removeprefix("\ufeff").strip():
                yield message
