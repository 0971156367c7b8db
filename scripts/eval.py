"""Score a model on files, or on all of its run's held-out data."""

import json

from plait.configs.options import EvalOptions, model_parser
from plait.configs.schema import Config
from plait.configs.terminal import say, show

READING = ("documents", "text", "prompt", "completion", "encoding")
ROW = "{id}\t{token!r}\t{log_probability:.6f}\t{likeliest_id}\t{likeliest!r}"
SUMMARY = "loss {loss:.4f}, perplexity {perplexity:,.2f}, {bits_per_byte:.4f} bits per byte, over {tokens:,} tokens"


def main(argv: list[str]) -> None:
    parser = model_parser("eval", __doc__, EvalOptions, more="[FILE ...] ")
    parser.add_argument("files", nargs="*", metavar="FILE", help="read as the run's data was, unless flags differ")
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--per-token", action="store_true", help="list log-probabilities and the likeliest tokens")
    parser.add_keys({f"data.{name}": Config.fields()[f"data.{name}"] for name in READING})
    arguments = parser.parse_args(argv)
    data = {name: arguments.values.pop(f"data.{name}") for name in READING if f"data.{name}" in arguments.values}
    options = EvalOptions.build(arguments.values)

    from plait.api import load

    exact = options.changed({"precision": "auto"}) if options.precision == "int8" else options
    model = load(arguments.model, **exact.hardware())
    say(f"Loaded {model.describe()}")
    found = model.evaluate(arguments.files, seq_len=options.seq_len, per_token=arguments.per_token, data=data)
    if arguments.json:
        show(json.dumps(found))
        return
    if tokens := found.get("per_token"):
        show("\n".join(["\t".join(tokens[0]), *map(ROW.format_map, tokens)]))
    show(SUMMARY.format_map(found))
