"""Every published form of a record gives what its plainest form gives."""

import json
import math
import re
import shlex

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from plait.configs.errors import UserError
from plait.data.batches import Batches
from tests.data.helpers import counted, prepare, save, text, turn

EOT, END = "<|endoftext|>", "<|im_end|>"
ASK, REPLY = turn("user", "Which river?\n\nIn Bath."), turn("assistant", "The Avon.")
CHAT = f"<|im_start|>user\nWhich river?\n\nIn Bath.{END}\n<|im_start|>assistant\nThe Avon.{END}"
WRONG = turn("assistant", "The Tyne.")


def read(folder, *rows, **keys):
    return prepare(save(folder / "a.jsonl", list(rows)), **keys)


def signed(prepared):
    """The text that is taught as good, and that which is taught as bad."""
    ids, weights = prepared.train.ids, prepared.train.weights
    return tuple(prepared.tokenizer.decode(ids[mask].tolist()) for mask in (weights > 0, weights < 0))


@pytest.mark.parametrize(
    "row",
    [
        [ASK, REPLY],
        {"messages": [ASK, REPLY, turn("user", "Thanks.")], "tools": None, "id": 7},
        {"Messages": json.dumps([ASK, REPLY]), "images": []},
        {"messages": [turn("Human", ASK["content"]), turn("gpt", REPLY["content"], tool_calls=None)]},
        {
            "conversations": [{"from": "human", "value": ASK["content"]}, {"from": "gpt", "value": "The Avon."}],
            "tools": "[]",
        },
        {"messages": [ASK, turn("assistant", [{"type": "text", "text": "The "}, {"type": "text", "value": "Avon."}])]},
        {"prompt": [ASK], "completion": [REPLY]},
        {"prompt": [ASK], "completion": "The Avon.", "label": True},
        {"instruction": "Which river?", "input": "In Bath.", "output": "The Avon.", "system": "", "history": []},
        {"instruction": "Which river?", "context": "In Bath.", "response": "The Avon.", "category": "qa"},
        {"instruction": ASK["content"], "input": math.nan, "output": "The Avon.", "weight": math.nan, "text": "x"},
        {"question": ASK["content"], "answer": "The Avon."},
        {"input": ASK["content"], "output": "The Avon."},
        {"prompt": ASK["content"], "response": "The Avon."},
    ],
)
def test_a_chat_in_any_form(tmp_path, row):
    prepared = read(tmp_path, row, row)
    assert (text(prepared), counted(prepared)) == (CHAT * 2, f"The Avon.{END}" * 2)


def test_a_system_prompt_and_a_history_in_fields_of_their_own(tmp_path):
    row = {"instruction": "c", "output": "d", "system": "s", "history": [["a", "b"]]}
    turns = [turn("developer", "s"), *map(turn, ["user", "assistant"] * 2, "abcd")]
    assert read(tmp_path, row).fingerprint == read(tmp_path, turns).fingerprint


@pytest.mark.parametrize(("answer", "shown"), [(42, "42"), (0, "0"), (False, "false"), ({"é": [1]}, '{"é": [1]}')])
def test_an_answer_that_is_no_text(tmp_path, answer, shown):
    assert counted(read(tmp_path, {"question": "q", "answer": answer})) == shown + END
    assert counted(read(tmp_path, {"q": "q", "a": answer}, prompt="{q}", completion="{a}")) == shown + EOT


def test_a_turns_weight(tmp_path):
    turns = [ASK, WRONG | {"weight": 0}, ASK, turn("assistant", "a", weight=0.5), ASK, WRONG | {"loss_weight": 0}]
    prepared = read(tmp_path, {"messages": turns, "weight": 4})
    assert (counted(prepared), set(prepared.train.weights)) == ("a" + END, {0, 2})
    assert "Tyne" in text(prepared)
    assert "1 of 1 records have a `weight`, which multiplies their loss." in read(tmp_path, turns).notes
    assert counted(read(tmp_path, {"prompt": [ASK, WRONG, ASK], "completion": [REPLY]})) == "The Avon." + END


SCHEMA, CALL = {"name": "depth", "parameters": {}}, {"name": "depth", "arguments": {"river": "Avon"}}


@pytest.mark.parametrize(
    "call",
    [
        turn("assistant", None, tool_calls=[{"id": "1", "function": CALL | {"arguments": '{"river":"Avon"}'}}]),
        {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]},
        {"role": "assistant", "function_call": CALL},
        {"from": "function_call", "value": json.dumps(CALL)},
        turn("assistant", [{"type": "tool_call", "value": json.dumps(CALL)}]),
    ],
)
@pytest.mark.parametrize("tokenizer", ["byte", "char"])
def test_tools_and_reasoning_reach_the_template(tmp_path, call, tokenizer):
    turns = [ASK, call, turn("observation", {"metres": 3}), REPLY | {"reasoning_content": "Hm."}]
    prepared = read(tmp_path, {"messages": turns, "tools": json.dumps([SCHEMA])}, tokenizer=tokenizer)
    assert (
        counted(prepared)
        == f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>{END}<think>\nHm.\n</think>\n\nThe Avon.{END}"
    )
    assert json.dumps({"type": "function", "function": SCHEMA}) in text(prepared)
    assert 'tool\n{"metres": 3}' in text(prepared)


@pytest.mark.parametrize(
    ("row", "good", "bad"),
    [
        ({"prompt": "It is", "chosen": " wet.", "rejected": " warm."}, " wet." + EOT, " warm." + EOT),
        ({"chosen": "It is wet.", "rejected": "It is warm."}, " wet." + EOT, " warm." + EOT),
        ({"prompt": [ASK], "chosen": [REPLY], "rejected": [WRONG]}, None, None),
        ({"prompt": "x", "chosen": [ASK, WRONG, ASK, REPLY], "rejected": [ASK, WRONG, ASK, WRONG]}, None, None),
        ({"conversations": [ASK, WRONG, ASK], "chosen": REPLY, "rejected": WRONG}, None, None),
        ({"question": "q", "history": [["a", "b"]], "chosen": "The Avon.", "rejected": "The Tyne."}, None, None),
    ],
)
def test_a_pair_is_two_records_in_one_window(tmp_path, row, good, bad):
    prepared = read(tmp_path, row)
    assert signed(prepared) == (good or "The Avon." + END, bad or "The Tyne." + END)
    assert prepared.train.rejected.tolist() == [False, True]
    assert Batches(prepared.train, prepared.vocabulary, prepared.natural_seq_len(1000)).count == 1


@pytest.mark.parametrize(("yes", "no"), [(True, False), ("TRUE", "False"), (1, 0), ("good", "bad")])
def test_an_answer_marked_bad_is_not_taught_as_good(tmp_path, yes, no):
    rows = [{"prompt": "a", "completion": "b", "label": yes}, {"prompt": "a", "completion": "c", "label": no}]
    assert signed(read(tmp_path, *rows)) == ("b" + EOT, "c" + EOT)
    assert signed(read(tmp_path, {"messages": [ASK, REPLY, ASK, WRONG], "label": no})) == ("", "The Tyne." + END)


def test_steps_are_bad_if_any_is(tmp_path):
    rows = [{"prompt": "p", "completions": ["a", " b"], "labels": [True, last]} for last in (True, False)]
    assert signed(read(tmp_path, *rows)) == ("\na b" + EOT,) * 2


def test_a_label_beside_one_unknown_field_is_its_answer(tmp_path):
    prepared = prepare(save(tmp_path / "a.csv", "Label,Remark\nfalse,dull\n,lost\ntrue,fine\n"))
    assert signed(prepared) == ("false<|endoftext|>true<|endoftext|>", "")
    assert "The model learns to answer each 'remark' with its 'label'." in prepared.notes
    for row in ({"id": "7", "label": "a"}, {"image": "a.png", "label": "a"}, {"a": "b", "c": None, "label": "d"}):
        with pytest.raises(UserError, match="has no field"):
            prepare(save(tmp_path / "b.jsonl", [row]))


def test_a_table_without_a_header_is_told_so(tmp_path):
    with pytest.raises(UserError, match="add a header row"):
        prepare(save(tmp_path / "a.csv", "I was charged twice,billing\nwhere is my parcel,shipping\n"))


def test_labels_that_are_no_verdicts(tmp_path):
    rows = [{"prompt": "a", "completion": "b", "label": label} for label in (0, 2)]
    with pytest.raises(UserError, match=r"'label' is 0 in .*line 1 and 2 in .*line 2"):
        read(tmp_path, *rows)
    notes = prepare(save(tmp_path / "a.csv", "text,label\nfine film,1\n")).notes
    assert "To teach the labels: --data.prompt '{text}' --data.completion '{label}'" in notes


def test_under_a_template_no_other_column_has_a_meaning(tmp_path):
    path = save(tmp_path / "a.csv", "text,weight,label\nflour,25,false\n")
    assert "1 of 1 records have a `weight`, which multiplies their loss." in prepare(path).notes
    assert prepare(path, prompt="{label}", completion="{text}").train.weights.max() == 1


def test_records_with_nothing_to_learn_are_left_out_and_named(tmp_path):
    good = {"prompt": "a", "completion": "b"}
    prepared = read(tmp_path, good, good | {"completion": None}, good | {"weight": 0}, [ASK], [ASK, turn("gpt", None)])
    assert text(prepared) == "ab" + EOT
    assert re.findall(r"Left out the records .* line (\d)", "\n".join(prepared.notes)) == ["2", "3", "4", "5"]
    with pytest.raises(UserError, match=r"No token counts.*weight 0"):
        read(tmp_path, good | {"weight": 0})


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"messages": [ASK, REPLY], "images": ["a.png"]}, "images"),
        ({"messages": [turn("user", [{"type": "image_url", "image_url": {"url": "a"}}]), REPLY]}, "image_url"),
        ({"messages": [ASK, REPLY | {"audio": {"id": "a"}}]}, "audio"),
    ],
)
def test_pictures_and_audio_are_refused_by_name(tmp_path, row, name):
    with pytest.raises(UserError, match=f"line 1: it holds '{name}'"):
        read(tmp_path, row)


def test_the_flags_in_a_refusal_work(tmp_path):
    row = {"id": "7", "Bird's name": "wren", "song": "trill"}
    with pytest.raises(UserError, match="it has id, Bird's name, song") as refusal:
        read(tmp_path, row)
    _, prompt, _, completion = shlex.split(re.search("add: (--data.prompt.*)", str(refusal.value))[1])
    assert text(read(tmp_path, row, prompt=prompt, completion=completion)) == "wrentrill" + EOT


def write_stream(table, path):
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", lambda *given: pq.write_table(*given, row_group_size=2)),
        ("a.arrow", write_stream),
        ("a.feather", pyarrow.feather.write_feather),
    ],
)
def test_columns_give_what_json_gives(tmp_path, name, write):
    calls = [turn("assistant", None, tool_calls=[{"function": CALL | {"arguments": {key: 1}}}]) for key in "ab"]
    rows = [{"messages": [ASK, answer], "text": None, "weight": math.nan} for answer in (*calls, REPLY)]
    rows.append({"messages": None, "text": "prose", "weight": 2.0})
    write(pa.Table.from_pylist(rows), tmp_path / name)
    assert prepare(tmp_path / name).fingerprint == read(tmp_path, *rows).fingerprint
    save(tmp_path / name, (tmp_path / name).read_bytes()[:-40])
    with pytest.raises(UserError, match=f"Cannot read .*{name}"):
        prepare(tmp_path / name)
