"""The flags of the commands that run a trained model."""

import secrets

from plait.configs.flags import Parser
from plait.configs.keys import Count, Natural, Positive, Section, Seed, key
from plait.configs.schema import Hardware


class Sampling(Section):
    tokens: Natural = key(256, "the most tokens to draw")
    temperature: float = key(0.8, "divides the logits; 0 always takes the likeliest token")
    top_k: Natural = key(0, "draw among this many likeliest tokens; 0 keeps all")
    top_p: Positive = key(1.0, "draw among the fewest likeliest tokens whose probability reaches this", le=1)
    seed: Seed = key(lambda: secrets.randbelow(10**6), "the same seed gives the same text (default: a new one)")


class SampleOptions(Hardware, Sampling):
    prompt: str = key("", "the text to continue")
    prompt_file: str | None = key(None, "a UTF-8 file that holds the prompt; - is standard input")
    count: Count = key(1, "how many samples to draw")
    stop: bool = key(True, "end a sample at end-of-text")


class ChatOptions(Hardware, Sampling):
    system: str = key("", "a system message to open the conversation with")
    seq_len: Count = key(4096, "the most tokens to remember, if the model's context allows")


class EvalOptions(Hardware):
    seq_len: Count | None = key(
        None, "predictions in one window (default: the model's context; with no FILE, the run's window)"
    )


def model_parser(command: str, description: str | None, options: type[Section], more: str = "") -> Parser:
    parser = Parser(command, description, usage=f"%(prog)s MODEL {more}[options]")
    parser.add_argument(
        "model", metavar="MODEL", help="a run, a checkpoint, a Hugging Face or PEFT folder, or a hub id"
    )
    parser.add_keys(options.fields())
    return parser
