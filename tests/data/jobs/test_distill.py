"""Against TRL's GOLD and Transformers, as scripts/record_distillation.py recorded them."""

import json
from types import SimpleNamespace

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet
from tokenizers import Tokenizer, pre_tokenizers

from tests.support import tiny
from tests.support.commands import ROOT
from tests.support.jobs import invoke, records, run, write_rows
from tests.support.models import log_probabilities
from tfexport.client.results import Offsets
from tfexport.data.jobs.masking import MaskedTokens, StudentTeacherPair
from tfexport.data.jobs.rendering import Example, Renderer, example_of
from tfexport.data.readers.opening import RowReader
from tfexport.data.readers.rows import Row
from tfexport.data.readers.selection import Selection
from tfexport.data.readers.sources import sources_of
from tfexport.errors import InputError
from tfexport.format.manifest_sections import ChatInfo, TokenizerInfo

CASES = json.loads((ROOT / "tests/fixtures/distillation.json").read_text())
END = "<|endoftext|>"


def chat(*turns):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(turns)]


def masked(record, role):
    return np.compress(record[f"{role}_mask"], record[f"{role}_ids"]).tolist()


def groups(record, role):
    """As GOLD lists them: by their place among the masked tokens."""
    own = np.compress(record[f"{role}_mask"], record[f"{role}_group"])
    return [np.flatnonzero(own == group).tolist() for group in range(record["group_count"])]


@pytest.fixture(scope="module")
def real(distilgpt2_out, smol_out, tmp_path_factory):
    home = tmp_path_factory.mktemp("distill")
    chats = [case["messages"] for case in CASES]
    chats += [
        chat("Hi", "\n\nHello  there"),
        chat("word " * 9000, "No."),
        chat("<|im_end|>", "a"),
        chat("Hi"),
    ]
    dataset = write_rows(home / "chats.jsonl", [{"messages": x} for x in chats])
    flags = "--dataset", dataset, "--out", home / "out", "--top-k", 4
    summary = run("distill", distilgpt2_out, smol_out, *flags)
    sides = [
        Tokenizer.from_file(str(x / "1/assets.extra/reference/tokenizer.json"))
        for x in (distilgpt2_out, smol_out)
    ]
    return records(home / "out"), summary, sides, home / "out"


def test_ids_groups_and_log_probabilities_are_the_references(real):
    for record, case in zip(real[0], CASES, strict=False):
        assert record["teacher_ids"] == case["teacher_ids"]
        for side, role in enumerate(("student", "teacher")):
            wanted, done = [], 0
            for turn in case["groups"]:
                wanted += [[done + i for i in group] for group in turn[side]]
                done = wanted[-1][-1] + 1
            assert groups(record, role) == wanted and done == sum(record[f"{role}_mask"])
        mask = np.array(record["teacher_mask"][1:], bool)
        for name in "logprobs", "top_ids", "top_logprobs":
            got = np.array(record[f"teacher_{name}"][1:])
            assert got[mask] == pytest.approx(np.array(case[name])[mask], abs=1e-3)
            assert not got[~mask].any()


def test_each_side_sees_only_its_own_markup(real):
    (record, *_), _, (student, teacher), _ = real
    a, b, c, d = (message["content"] for message in CASES[0]["messages"])
    assert student.decode(record["student_ids"], False) == f"{a}\n{b}{END}{c}\n{d}{END}"
    assert student.decode(masked(record, "student"), False) == f"{b}{END}{d}{END}"
    assert teacher.decode(masked(record, "teacher"), False) == f"{b}<|im_end|>{d}<|im_end|>"


def test_a_token_that_straddles_prompt_and_reply_is_the_replys(real):
    record, (student, teacher) = real[0][2], real[2]
    for role, tokenizer, end in ("student", student, END), ("teacher", teacher, "<|im_end|>"):
        # The line end before the reply shares a token with the first of the reply's own.
        assert tokenizer.decode(masked(record, role), False) == f"\n\n\nHello  there{end}"
        assert sum(map(len, groups(record, role))) == len(masked(record, role))


def test_rows_that_cannot_be_used_are_reported(real):
    long, forged, unanswered = real[0][3:]
    assert long["error"].startswith("prompt_too_long") and long["teacher_ids"] == []
    assert "special token" in forged["error"] and "no turn of the assistant" in unanswered["error"]
    assert real[1]["errors"] == {"prompt_too_long": 1, "invalid_row": 2}


def test_the_vocabularies_are_mapped_by_bytes(real):
    found = json.loads((real[3] / "_vocabulary_map.json").read_text())
    student, teacher = (tokenizer.get_vocab() for tokenizer in real[2])
    # Both spell bytes in one alphabet, so equal entries are equal bytes.
    assert set(pre_tokenizers.ByteLevel.alphabet()) <= student.keys()
    for name, own, other in (
        ("student_to_teacher", student, teacher),
        ("teacher_to_student", teacher, student),
    ):
        assert found[name] == [other.get(piece, -1) for piece in sorted(own, key=own.get)]


@pytest.mark.parametrize(
    ("row", "prompt", "reply"),
    [
        ({"text": "The fox"}, "", "The fox"),
        ({"prompt": "Q:\x01", "completion": "the dog"}, "Q:\x01", "the dog"),
        ({"prompt": chat("a", "b", "c"), "completion": [chat("", "d")[1]]}, f"a\nb{END}c\n", "d"),
        (
            {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]},
            "hi\n",
            "yo",
        ),
    ],
)
def test_each_kind_of_row(embedded, tiny_model, tmp_path, row, prompt, reply):
    dataset = write_rows(tmp_path / "a.jsonl", [row])
    run("distill", embedded.grpc, embedded.rest, "--dataset", dataset, "--out", tmp_path / "out")
    (record,), tokenizer = records(tmp_path / "out"), tiny.tokenizer()
    (ids,) = tokenizer([END + prompt + reply + END])
    assert record["student_ids"] == record["teacher_ids"] == ids
    assert tokenizer.detokenize([masked(record, "student")]) == [reply + END]
    (table,) = log_probabilities(tiny_model.backbone, [ids])
    assert record["teacher_top_ids"][-1] == np.argsort(-table[len(ids) - 2])[:16].tolist()


def test_a_student_or_a_teacher_that_will_not_do(embedded, tmp_path):
    flags = "--dataset", write_rows(tmp_path / "a.txt", ["a"]), "--out", tmp_path / "out"
    for more, message in (
        (("--top-k", 0), "--top-k is 0"),
        (("--template-argument", "x=1"), "takes x"),
    ):
        assert message in invoke("distill", embedded.grpc, embedded.grpc, *flags, *more).output


def by_letter(template, example):
    """A side whose every character is a token, and whose template ends a turn with `$`."""
    entry = template and ChatInfo(template, {}, {"$": 36})
    manifest = SimpleNamespace(chat=entry, tokenizer=TokenizerInfo(128), model=None)
    rendered = Renderer(manifest, "", {})(example)
    places = list(range(len(rendered.text) + 1))
    return MaskedTokens(rendered, Offsets(list(rendered.text.encode()), places[:-1], places[1:]))


def test_a_template_that_trims_or_drops_reasoning_shares_what_is_left():
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content.split('</t>')[-1] | trim }} ${% endfor %}"
    )
    example = Example(chat("user", " <t>user</t> user ", "b", "no"), [1, 3], True)
    sides = StudentTeacherPair(by_letter(None, example), by_letter(template, example)).align().sides
    assert [bytes(x.ids[x.mask > 0].tolist()) for x in sides] == [
        b" <t>user</t> user no",
        b"user$no$",
    ]
    assert [bytes(x.ids[x.group >= 0].tolist()) for x in sides] == [b"userno"] * 2
    assert [x.group[x.group >= 0].tolist() for x in sides] == [list(range(6))] * 2


def test_tool_calls_and_reasoning_are_the_assistants():
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}"
        "{% for call in m.tool_calls or [] %}<{{ call.name }}>{% endfor %}${% endfor %}"
    )
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    messages = [*chat("a"), call, *chat("b"), call | {"content": "So", "reasoning_content": "Hm"}]
    example = example_of(Row("Line 1", {"messages": messages}, {}))
    side, _ = StudentTeacherPair(*(by_letter(template, example) for _ in range(2))).align().sides
    assert bytes(side.ids[side.mask > 0].tolist()) == b"<f>$HmSo<f>$"


def test_columns_by_other_names(embedded, tmp_path):
    rows = [
        {"q": "", "a": "the dog", "completion": "a fox"},
        {"q": "Hi", "a": END, "completion": "b"},
    ]
    job = (
        "distill",
        embedded.grpc,
        embedded.grpc,
        "--dataset",
        write_rows(tmp_path / "a.jsonl", rows),
    )
    for name, flags in [("a", ["--completion-column", "a"]), ("completion", [])]:
        run(*job, "--column", "q", *flags, "--out", tmp_path / name)
        replies = [masked(record, "student") for record in records(tmp_path / name)]
        assert tiny.tokenizer().detokenize(replies) == [row[name] + END for row in rows]
    assert "'typo'" in invoke(*job, "--column", "typo", "--out", tmp_path / "c").output
    forged = write_rows(tmp_path / "b.jsonl", [{"messages": chat(f"a{END}", "b")}])
    result = invoke(*job[:-1], forged, "--out", tmp_path / "d")
    assert result.exit_code == 1 and "1 invalid_row" in result.output


def calling(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [*chat("a"), {"role": "assistant", "content": "", "tool_calls": [call]}]


def tool(name, *parameters):
    schema = {"type": "object", "properties": {x: {"type": "string"} for x in parameters}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


@pytest.mark.parametrize("encode", [lambda value: value, json.dumps], ids=["objects", "text"])
@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_each_tool_call_keeps_its_own_arguments(tmp_path, name, encode):
    arguments = {"weather": {"city": "Oslo"}, "add": {"x": 1, "by": {"y": 2}}, "now": {}}
    # Only Parquet's objects cannot tell a null that is meant from one of their schema.
    if name == "a.jsonl" or encode is json.dumps:
        arguments["clear"] = {"city": None}
    rows = [
        {"messages": calling(function, encode(own)), "tools": encode([tool(function, *own)])}
        for function, own in arguments.items()
    ]
    path = write_rows(tmp_path / name, rows)
    if name == "a.parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    selection = Selection(optional=("tools",))
    found = RowReader(sources_of(str(path), selection, print), selection, print).rows()
    assert [(x.messages, x.tools) for x in (example_of(row) for _, row in found)] == [
        (calling(function, own), [tool(function, *own)]) for function, own in arguments.items()
    ]


def test_arguments_that_are_not_json_fail_their_row():
    with pytest.raises(InputError, match="Line 1 is not valid JSON under 'arguments'"):
        example_of(Row("Line 1", {"messages": calling("f", '{"city": "Os')}, {}))


def test_a_first_token_that_nothing_predicts_is_in_no_mask():
    example = Example([{"role": "assistant", "content": "abc"}], [0], False)
    pair = StudentTeacherPair(by_letter(None, example), by_letter(None, example)).align()
    assert [(x.mask.tolist(), x.group.tolist()) for x in pair.sides] == [
        ([0, 1, 1], [-1, 0, 1])
    ] * 2
