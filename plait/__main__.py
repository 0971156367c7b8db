"""The entry point, which hands over to one command."""

import sys
from importlib import import_module

from plait import __version__
from plait.configs.errors import UserError, run_command

COMMANDS = {
    "train": "train or fine-tune a model, or resume a run",
    "sample": "continue a prompt",
    "chat": "talk to a model",
    "eval": "score a model on text",
    "export": "write a model for Hugging Face, llama.cpp or llama2.c",
    "bench": "time a training step, op by op",
    "plot": "compare the curves of runs",
    "info": "show the devices and presets",
}
USAGE = """usage: plait COMMAND [ARGUMENTS]

Train small transformer language models.

{}

Try `plait train austen`, or `plait train --data book.txt --minutes 5`.
`plait COMMAND --help` lists a command's arguments.""".format(
    "\n".join(f"  {name:8}{summary}" for name, summary in COMMANDS.items())
)


def dispatch(argv: list[str]) -> None:
    command = argv[0] if argv else "--help"
    if command in COMMANDS:
        import_module("plait.train" if command == "train" else f"plait.scripts.{command}").main(argv[1:])
    elif command in ("-h", "--help", "help"):
        print(USAGE)
    elif command == "--version":
        print(f"plait {__version__}")
    else:
        from plait.configs.keys import suggestion

        near = suggestion(command, list(COMMANDS))
        raise UserError(f"there is no command {command!r}.{near}\nCommands: {', '.join(COMMANDS)}")


def main() -> None:
    run_command(dispatch, sys.argv[1:])


if __name__ == "__main__":
    main()
