import csv
import io
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.configs.errors import UserError
from plait.data.files import contents
from plait.data.records import json_rows
from tests.data.helpers import counted, pieces, prepare, save, text

EOT = "<|endoftext|>"
PAIRS = [{"prompt": 'Say "hi", twice;\n', "completion": "hi, hi"}, {"prompt": "2+2=", "completion": "4"}]
LINES = [json.dumps(pair) for pair in PAIRS]
CELLS = st.text(st.sampled_from('ab é𝄞,;\t"\n\\[]{}\u2028'), max_size=12)


def table(rows, header=("prompt", "completion"), **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header, *((row["prompt"], row["completion"]) for row in rows)])
    return out.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "blank.jsonl": "\ufeff\r\n" + "\r\n\r\n".join(LINES),
        "lines.json": "\n".join(LINES),
        "array.JSON": json.dumps(PAIRS, indent=2),
        "array.jsonl": json.dumps(PAIRS),
        "case.jsonl": "\n".join(LINES).replace('"prompt"', '"Prompt"'),
        "ended.jsonl": [pair | {"completion": pair["completion"] + EOT} for pair in PAIRS],
        "commas.csv": table(PAIRS) + "\r\n,\r\n",
        "semicolons.csv": "\n" + table(PAIRS, (" Prompt", "COMPLETION ", ""), delimiter=";"),
        "spaced.csv": 'prompt, completion\n"Say ""hi"", twice;\n", "hi, hi"\n2+2=, 4',
        "decimal.csv": 'prompt;completion;weight\n"Say ""hi"", twice;\n";hi, hi;0,5\n2+2=;4;',
        "tabs.tsv": table(PAIRS, delimiter="\t").encode("utf-16"),
    }.items(),
    ids=range(11),
)
def test_every_form_gives_the_same_records(tmp_path, name, content):
    prepared = prepare(save(tmp_path / name, content))
    assert text(prepared) == f'Say "hi", twice;\nhi, hi{EOT}2+2=4{EOT}'
    assert counted(prepared) == f"hi, hi{EOT}4{EOT}"


@given(
    st.lists(st.fixed_dictionaries({"prompt": CELLS.filter(bool), "completion": CELLS.filter(str.strip)}), max_size=5),
    st.sampled_from(["lines", "array", ",", ";", "\t"]),
    st.integers(1, 40),
)
def test_records_survive_writing_and_reading(tmp_path_factory, rows, form, block):
    if form in ("lines", "array"):
        name, content = "a.json", rows if form == "lines" else json.dumps(rows, indent=1, ensure_ascii=False)
    else:
        name, content = "a.csv", table(rows, delimiter=form)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contents, "BLOCK", block)
        found = pieces(save(tmp_path_factory.getbasetemp() / name, content))
    assert [{"prompt": piece.prompt, "completion": piece.text} for piece in found] == rows


@given(
    st.lists(st.sampled_from([*'{}[]:,;"\n\\1', '"text"', '"messages"', '"weight"', "text", "null"])).map("".join),
    st.sampled_from(["a.json", "a.csv"]),
)
def test_a_garbled_file_gives_text_or_a_message(tmp_path_factory, content, name):
    with suppress(UserError):
        assert all(piece.text for piece in pieces(save(tmp_path_factory.getbasetemp() / name, content)))


@pytest.mark.parametrize(
    ("name", "third_line", "message"),
    [
        ("a.jsonl", '{"text": "unclosed}\n{"text": "b"}', "not valid JSON"),
        ("a.jsonl", '{"text": "a"\n{"text": "b"}', "not valid JSON"),
        ("a.jsonl", '[{"text": "a"},', "ends before its array"),
        ("a.jsonl", "7", "must be an object"),
        ("a.jsonl", '{"body": "a"}', "no field 'text'; it has body"),
        ("a.jsonl", '{"prompt": "a"}', "no field 'completion'"),
        ("a.jsonl", '{"text": [1]}', "must be text, not"),
        ("a.jsonl", '{"text": "\\ud83d"}', "half of a character"),
        ("a.jsonl", '{"text": "a", "weight": Infinity}', "'weight' must be a number"),
        ("a.jsonl", '{"messages": ["hi"]}', "must be a list of"),
        ("a.jsonl", '{"messages": [{"role": "narrator", "content": "a"}]}', "'narrator' is unknown"),
        ("a.jsonl", '{"text": "a", "x": ' + "[" * 100 + "]" * 100 + "}", "nested more than 100"),
        ("a.jsonl", '{"x": ' + "[" * 100_000, "nested more than 100"),
        ("a.jsonl", '{"text": ' + "1" * 5000 + "}", "too many digits"),
        ("a.csv", "one, two", "2 cells"),
        ("a.csv", '"unclosed\nmore', "goes in quotes"),
    ],
    ids=range(16),
)
def test_a_broken_record_is_named_by_file_and_line(tmp_path, name, third_line, message):
    good = "text\nfine\n" if name == "a.csv" else '{"text": "fine"}\n\n'
    with pytest.raises(UserError, match=f"{name}, line 3: .*{message}"):
        prepare(save(tmp_path / name, good + third_line))


def test_the_limits_of_a_record(tmp_path, monkeypatch):
    nested = "[" * (json_rows.DEEPEST - 1) + "]" * (json_rows.DEEPEST - 1)
    assert text(prepare(save(tmp_path / "a.jsonl", '{"text": "[[", "x": ' + nested + "}"))) == "[["
    monkeypatch.setattr(contents, "LONGEST", 100)
    monkeypatch.setattr(contents, "BLOCK", 16)
    with pytest.raises(UserError, match=r"line 1: .* at most 100 characters"):
        prepare(save(tmp_path / "a.jsonl", '{"text": "' + "a" * 1000))


def test_a_spreadsheet_is_not_read_as_prose(tmp_path):
    path = save(tmp_path / "a.csv", "Title,Main Body,id\nA,{b},1\nC,d,2\n")
    with pytest.raises(UserError, match=r"(?s)it has title, main body, id.*--data\.text"):
        prepare(path)
    prepared = prepare(path, text=r"{title}\n{{{Main Body}}}")
    assert text(prepared) == "A\n{{b}}" + EOT + "C\n{d}"
    assert "Fields not used: id" in prepared.notes
    assert counted(prepare(path, prompt="{title}: ", completion="{id}")) == f"1{EOT}2{EOT}"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"text": "body"}, r"'\{body\}'"),
        ({"text": "{body.__class__}"}, "no field"),
        ({"text": "{body}", "prompt": "{body}"}, "not both"),
    ],
)
def test_a_mistaken_template(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        prepare(save(tmp_path / "a.jsonl", [{"body": "a"}]), **keys)


def test_weights_multiply_the_counted_tokens(tmp_path):
    rows = [{"prompt": "ab", "completion": "c", "weight": -0.5}, {"text": "de", "weight": "2"}, {"text": "f"}]
    prepared = prepare(save(tmp_path / "a.jsonl", rows))
    assert text(prepared) == f"abc{EOT}{EOT}de{EOT}{EOT}f{EOT}"
    assert prepared.train.weights.tolist() == [0, 0, -0.5, -0.5, 0, 2, 2, 2, 0, 1, 1]
    assert prepared.train.lengths.tolist() == [4, 4, 3]


@pytest.mark.parametrize(
    "top",
    [
        "Export of 3 May\n\n",
        "Birds, songs, and more\n,,\n",
        "Text;;\n",
        "sep=;\n",
        "\ufeffsep=;\nTitle\nBy me\n",
        "# a\n",
    ],
)
def test_what_stands_above_a_header(tmp_path, top):
    assert counted(prepare(save(tmp_path / "a.csv", top + table(PAIRS, delimiter=";")))) == f"hi, hi{EOT}4{EOT}"


@pytest.mark.parametrize(
    ("cells", "meant"),
    [
        (['"Hold on', "tight", 'a 2" pin'], None),
        (['"No," he said.', '"Yes"'], None),
        (['"""No,"" he said."', '"a, b"'], ['"No," he said.', "a, b"]),
        (['"two\nlines"', "one"], ["two\nlines", "one"]),
    ],
)
def test_a_tsv_file_with_or_without_quoting(tmp_path, cells, meant):
    path = save(tmp_path / "a.tsv", "prompt\tcompletion\n" + "".join(f"p\t{cell}\n" for cell in cells))
    assert [piece.text for piece in pieces(path)] == (meant or cells)
