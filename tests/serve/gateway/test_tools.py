"""Tool calls, reasoning and structured replies, through the unmodified `openai` client.

No small real model calls tools by itself. So the parsers read what each family's published template
writes, and a scripted model stands in for one that has chosen to call.
"""

import json
from contextlib import contextmanager
from typing import Literal

import openai
import pydantic
import pytest

from tests.support import gateways, scripted
from tests.support.in_process import InProcess
from tests.support.vocabularies import packaged
from tfexport.format.chat_template import ChatTemplate
from tfexport.format.manifest_sections import ChatInfo
from tfexport.serve.gateway.chat_messages import MessageWriter
from tfexport.serve.gateway.reply_parsing import ReplyParser, call_format_of

pytestmark = pytest.mark.slow

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": CITY}}]
QUESTION = [{"role": "user", "content": "Is it cold in Oslo?"}]


def published(name):
    return packaged("trl", f"trl/chat_templates/{name}.jinja").read_text()


def template_of(name):
    variables = {"bos_token": "<s>", "eos_token": "</s>"}
    empty = {"turn_markers": [], "lstrip": [], "rstrip": [], "opens_with_space": False}
    chat = {"template": published(name), "tool_template": None, "special_tokens": {}}
    return ChatTemplate(ChatInfo(variables=variables, **chat, **empty))


def streamed(parser, text):
    """Returns the reasoning, the content and the calls that come a character at a time."""
    writer = MessageWriter(parser)
    deltas = [writer.delta(x, is_final=False) for x in text] + [writer.delta("", is_final=True)]
    calls = {}
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        name, arguments = calls.get(call["index"], (call["function"].get("name"), ""))
        calls[call["index"]] = name, arguments + call["function"]["arguments"]
    reasoning, content = (
        "".join(x.get(key, "") for x in deltas) for key in ("reasoning", "content")
    )
    whole = MessageWriter(parser).message(text)
    assert (whole.get("reasoning", ""), whole["content"] or "") == (reasoning, content)
    assert [tuple(x["function"].values()) for x in whole.get("tool_calls", ())] == [*calls.values()]
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls.values()]


@pytest.mark.parametrize(
    "name, call_format, end, count",
    [
        ("qwen2_5", "hermes", "<|im_end|>", 2),
        ("qwen3", "hermes", "<|im_end|>", 2),
        ("llama3_1", "llama3", "<|eot_id|>", 1),
        ("llama3_2", "llama3", "<|eot_id|>", 1),
        ("mistral_7b_v0_3", "mistral", "</s>", 2),
        ("mistral_nemo", "mistral", "</s>", 2),
        ("mistral_medium_3_5", "mistral", "</s>", 2),
    ],
)
def test_the_calls_that_a_published_template_writes(name, call_format, end, count):
    template = template_of(name)
    assert call_format_of(template) == call_format
    wanted = [("f", {"city": 'Zürich "}], </tool'}), ("f", {"city": {"x": [1, None]}})][:count]
    calls = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": f, "arguments": x}}
        for index, (f, x) in enumerate(wanted)
    ]
    answered = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}]
    (prompt,) = template.parts(QUESTION, tools=TOOLS)
    (whole,) = template.parts(answered, tools=TOOLS, add_generation_prompt=False)
    reply = whole.removeprefix(prompt).partition(end)[0]
    parser = ReplyParser(template.mentions("</think>"), False, call_format, ("f",))
    assert streamed(parser, reply) == ("", "", wanted)


@pytest.mark.parametrize("name", ["qwen3_coder", "glm4moe", "gptoss", "smollm2"])
def test_other_ways_to_write_calls_are_not_taken_for_a_known_one(name):
    assert call_format_of(template_of(name)) is None


CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'


@pytest.mark.parametrize(
    "call_format, text, wanted",
    [
        ("hermes", f"<think>\nHm <b>\n</think>\n\nSure.\n{CALL}", ("Hm <b>", "Sure.", [("f", {})])),
        ("hermes", "<think>Cut off </thi", ("Cut off </thi", "", [])),
        ("hermes", "a < b <tool", ("", "a < b <tool", [])),
        (
            "hermes",
            "So <tool_call>{oops}</tool_call>",
            ("", "So <tool_call>{oops}</tool_call>", []),
        ),
        ("hermes", f'{CALL}<tool_call>{{"na', ("", '<tool_call>{"na', [("f", {})])),
        (
            "llama3",
            '{"name": "Ada", "parameters": {}}',
            ("", '{"name": "Ada", "parameters": {}}', []),
        ),
        ("llama3", " Just text", ("", " Just text", [])),
    ],
)
def test_text_beside_calls_is_never_lost(call_format, text, wanted):
    assert streamed(ReplyParser(True, False, call_format, ("f",)), text) == wanted


@contextmanager
def client_of(folder, template, special, script):
    tokenizer = scripted.space_tokenizer(*special)
    tokenizer.add_tokens([piece for piece in script if piece not in tokenizer.get_vocab()])
    tokenizer.chat_template = published(template)
    scripted.write_folder(folder, tokenizer, script)
    config = json.loads((file := folder / "config.json").read_text())
    file.write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    ours = InProcess(folder).with_graphs()
    with gateways.serving(gateways.backend_of(ours)) as gateway:
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{gateway.port}/v1", api_key="none")


@pytest.mark.rotating(3)
def test_a_tool_loop_with_mistrals_special_tokens(tmp_path):
    special = "[INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]".split()  # noqa: SIM905
    script = ["[/INST]", "[TOOL_CALLS]", '[{"name":"f",', '"arguments":{"city":"Oslo"}}]', "</s>"]
    script += "[/TOOL_RESULTS]", "▁Y", "e", "s"
    with client_of(tmp_path, "mistral_7b_v0_3", special, script) as client:
        asked = {"model": "m", "tools": TOOLS, "temperature": 0, "max_tokens": 9}
        (choice,) = client.chat.completions.create(messages=QUESTION, **asked).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"city": "Oslo"})

        with client.chat.completions.stream(messages=QUESTION, **asked) as stream:
            (again,) = stream.get_final_completion().choices[0].message.tool_calls
        assert again.function.arguments == call.function.arguments

        result = {"role": "tool", "tool_call_id": "call_of_another_api", "content": "-3"}
        messages = [*QUESTION, choice.message, result]
        (choice,) = client.chat.completions.create(messages=messages, **asked).choices
        assert (choice.finish_reason, choice.message.content) == ("stop", "Yes")


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Bern"]


class Trip(pydantic.BaseModel):
    to: Place
    days: Literal[1, 2]


@pytest.mark.rotating(3)
def test_schemas_and_forced_calls_on_a_template_with_no_tools(tmp_path):
    with client_of(tmp_path, "smollm2", ["<|im_start|>", "<|im_end|>"], [":", "▁N", "o"]) as client:
        asked = {"model": "m", "messages": [QUESTION[0] | {"type": "text"}], "temperature": 0}
        parse, create = client.chat.completions.parse, client.chat.completions.create
        assert isinstance(parse(response_format=Trip, **asked).choices[0].message.parsed, Trip)

        asked["tools"] = [openai.pydantic_function_tool(x) for x in (Trip, Place)]
        named = {"type": "function", "function": {"name": "Place"}}
        message = parse(tool_choice=named, **asked).choices[0].message
        assert isinstance(message.tool_calls[0].function.parsed_arguments, Place)
        allowed = {
            "mode": "required",
            "tools": [{"type": "function", "function": {"name": "Trip"}}],
        }
        for choice in ("required", {"type": "allowed_tools", "allowed_tools": allowed}):
            with client.chat.completions.stream(
                tool_choice=choice, parallel_tool_calls=False, **asked
            ) as stream:
                (call,) = stream.get_final_completion().choices[0].message.tool_calls
            assert isinstance(call.function.parsed_arguments, Trip | Place)
        assert call.function.name == "Trip"

        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "-3"}
        asked["messages"] += message, result
        assert create(tool_choice="none", **asked).choices[0].finish_reason == "stop"
        with pytest.raises(openai.BadRequestError, match="has no tools"):
            create(**asked)
        with pytest.raises(openai.BadRequestError, match="not in tools"):
            create(tool_choice={"type": "function", "function": {"name": "g"}}, **asked)
        unique = {"name": "a", "schema": {"type": "array", "uniqueItems": True}}
        del asked["tools"]
        with pytest.raises(openai.BadRequestError, match="uniqueItems"):
            create(response_format={"type": "json_schema", "json_schema": unique}, **asked)

        asked["messages"] = [*QUESTION, {"role": "assistant", "content": "Answer:"}]
        reply = create(extra_body={"continue_final_message": True}, **asked)
        assert reply.choices[0].message.content == " No"


@pytest.mark.rotating(3)
def test_reasoning_has_a_field_of_its_own(tmp_path):
    special = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]
    script = ["<0x0A>", "<think>", "H", "m", "</think>", "N", "o"]
    with client_of(tmp_path, "qwen3", special, script) as client:
        asked = {"model": "m", "messages": QUESTION, "temperature": 0}
        message = client.chat.completions.create(**asked).choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm", "No")
        deltas = [x.choices[0].delta for x in client.chat.completions.create(stream=True, **asked)]
        assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == "Hm"
        assert "".join(delta.content for delta in deltas) == "No"
