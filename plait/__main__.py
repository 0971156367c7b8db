"""The entry point, which finds the source tree and hands over to one command."""

import sys
from importlib import import_module
from pathlib import Path

from plait import __version__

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
        import_module("train" if command == "train" else f"scripts.{command}").main(argv[1:])
    elif command in ("-h", "--help", "help"):
        print(USAGE)
    elif command == "--version":
        print(f"plait {__version__}")
    else:
        from configs.errors import UserError
        from configs.keys import suggestion

        near = suggestion(command, list(COMMANDS))
        raise UserError(f"there is no command {command!r}.{near}\nCommands: {', '.join(COMMANDS)}")


def main() -> None:
    # A wheel carries the tree inside this package, and a checkout has it alongside. It goes first on the path, so
    # that nobody else's `data` or `model` is taken for ours.
    package = Path(__file__).resolve().parent
    sys.path.insert(0, str(package if (package / "configs").is_dir() else package.parent))
    from configs.errors import run_command

    run_command(dispatch, sys.argv[1:])


if __name__ == "__main__":
    main()
