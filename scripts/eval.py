"""Score a model on files, or on all of its run's held-out data."""

import json

from plait.configs.options import EvalOptions, model_parser
from plait.configs.schema import Config
from plait.configs.terminal import say, show

READING = ("documents", "text", "prompt", "completion", "encoding")
ROW = "{id}\t{token!r}\t{log_probability:.6f}\t{likeliest_id}\t{likeliest!r}"
SUMMARY = "loss {loss:.4f}, perplexity {perplexity:,.2f}, {bits_per_byte:.4f} bits per byte, over {tokens:,} tokens"
PREFERENCES = "preference accuracy {preference_accuracy:.1%}, preference loss {preference_loss:.4f}"
WRONG_SHOWN = 5


def main(argv: list[str]) -> None:
    parser = model_parser("eval", __doc__, EvalOptions, more="[FILE ...] ")
    parser.add_argument("files", nargs="*", metavar="FILE", help="read as the run's data was, unless flags differ")
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--per-token", action="store_true", help="list log-probabilities and the likeliest tokens")
    parser.add_argument("--generate", action="store_true", help="answer each record's prompt greedily, and compare")
    parser.add_keys({f"data.{name}": Config.fields()[f"data.{name}"] for name in READING})
    arguments = parser.parse_args(argv)
    data = {name: arguments.values.pop(f"data.{name}") for name in READING if f"data.{name}" in arguments.values}
    options = EvalOptions.build(arguments.values)

    from plait.api import load
    from plait.training.scoring.answers import Answer

    model = load(arguments.model, **options.for_scoring())
    say(f"Loaded {model.describe()}")
    asked = {"per_token": arguments.per_token, "generate": arguments.generate}
    found = model.evaluate(arguments.files, seq_len=options.seq_len, data=data, **asked)
    if arguments.json:
        show(json.dumps(found))
        return
    if tokens := found.get("per_token"):
        show("\n".join(["\t".join(tokens[0]), *map(ROW.format_map, tokens)]))
    show(SUMMARY.format_map(found))
    if "preference_accuracy" in found:
        show(PREFERENCES.format_map(found))
    if answers := [Answer(**each) for each in found.get("answers", [])]:
        wrong = [each for each in answers if not each.is_right]
        show(f"exact match {found['exact_match']:.1%}: {len(answers) - len(wrong):,} of {len(answers):,} answers")
        for each in wrong[:WRONG_SHOWN]:
            show(f"\n{each}")
