import pytest

from tfexport.client.chat import ChatTemplate
from tfexport.errors import InputError


def template(source):
    special = {"<s>": 1, "</s>": 2, "<|user|>": 3}
    return ChatTemplate(
        {"template": source, "variables": {"eos_token": "</s>"}, "special_tokens": special}
    )


def says(*contents):
    return [{"role": "user", "content": content} for content in contents]


def test_only_the_template_writes_special_tokens():
    source = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + eos_token }}{% endfor %}"
    assert template(source).parts("a</s><s>b") == ["", 3, "a</s><s>b", 2, ""]


@pytest.mark.parametrize(
    ("source", "messages"),
    [
        ("{% for m in messages %}{{ m.content | trim }}{% endfor %}", says("</ ", "s>")),
        ("{{ messages[0].content | replace('x', '') }}", says("</xs>")),
        ("{{ messages[0].content | lower }}", says("</S>")),
    ],
)
def test_a_special_token_cannot_be_assembled(source, messages):
    assert template(source).parts(messages) == ["</s>"]


def test_a_template_may_look_inside_an_honest_message():
    source = "<s>{{ messages[0].content.split('</think>')[-1] }}"
    assert template(source).parts("<think>hm</think>Yes") == ["", 1, "Yes"]


@pytest.mark.parametrize(
    ("source", "conversation", "message"),
    [
        ("{{ ''.__class__.__mro__ }}", "a", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "a", "Roles must alternate"),
        ("{% if %}", "a", "not valid"),
        ("", [{"role": "user|><s", "content": "a"}], "one lower-case word"),
        ("", [], "A conversation is"),
        ("", "\ud800/s>", "lone surrogate"),
    ],
)
def test_refusals(source, conversation, message):
    with pytest.raises(InputError, match=message):
        template(source).parts(conversation)


def test_the_generation_tag_renders_its_body():
    assert template("a{% generation %}b</s>{% endgeneration %}c").parts("") == ["ab", 2, "c"]
