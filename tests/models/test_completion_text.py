"""The text of a completion and of a chat's reply, beside what Transformers decodes."""

import pytest

import tfexport
from tests.support import scripted
from tests.support.in_process import InProcess
from tfexport.client.token_decoder import TokenDecoder
from tfexport.tokenizer.detokenizer import clean_up_spaces

# As in a base model that was tuned on chats, a turn does not end with the end token.
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)
SCRIPT = [":", "▁Y", "e", "<|note|>", "s", "▁I", "▁d", "o", ".", "<|end|>", "▁N", "x", "</s>"]


@pytest.fixture(scope="module")
def tokenizer():
    made = scripted.space_tokenizer("<|turn|>", "<|end|>", "<|note|>")
    made.chat_template = TEMPLATE
    return made


@pytest.fixture(scope="module")
def model(tokenizer, tmp_path_factory):
    return InProcess(scripted.write_folder(tmp_path_factory.mktemp("scripted"), tokenizer, SCRIPT))


def test_a_completion_skips_special_tokens_and_keeps_its_first_space(model, tokenizer):
    (made,) = (client := model.client()).generate(["Q:"])
    assert tokenizer.convert_ids_to_tokens(made.token_ids) == SCRIPT[1:-1]
    whole = tokenizer.decode(tokenizer("Q:").input_ids + made.token_ids, skip_special_tokens=True)
    assert "Q:" + made.completion == whole == "Q: Yes I do. Nx"
    assert "".join(client.stream("Q:")) == made.completion


@pytest.mark.parametrize(("stop", "wanted"), [("<|note|>", " Ye"), ("I d", " Yes "), ("Y", " ")])
def test_a_stop_string_may_be_a_special_token_or_follow_one(model, stop, wanted):
    client = model.client()
    assert client.generate(["Q:"], stop=stop)[0].completion == wanted
    assert "".join(client.stream("Q:", stop=stop)) == wanted


def test_a_reply_has_no_leading_space_and_ends_with_its_turn(model, tokenizer):
    client, messages = model.client(), [{"role": "user", "content": "Well?"}]
    (reply,) = client.chat([messages])
    assert reply.completion == tokenizer.decode(reply.token_ids, skip_special_tokens=True)
    assert (reply.completion, reply.finish_reason) == ("Yes I do.", "stop")
    pieces = list(client.stream(messages))
    assert ("".join(pieces), pieces[-1].finish_reason) == ("Yes I do.", "stop")
    assert client.chat([messages], stop=" I")[0].completion == "Yes"


def test_the_tokens_of_a_prompt_add_up_to_its_text(model, tokenizer):
    client = model.client()
    token_decoder = TokenDecoder(client._sender, client.model.manifest())
    for text in ("a b c d", "  two spaces", "é!"):
        ids = tokenizer(text, add_special_tokens=False).input_ids
        assert b"".join(token_decoder.bytes_from_start(ids)).decode() == tokenizer.decode(ids)


def test_spaces_are_cleaned_up_as_in_transformers(tokenizer):
    texts = ["Norway . they", "a , b ? c ! it 's , is n't ' so ' we 've I 'm they 're", " .  ."]
    found = [text.decode() for text in clean_up_spaces(texts).numpy()]
    assert found == [tokenizer.clean_up_tokenization(text) for text in texts]


@pytest.mark.slow
def test_verification_compares_the_text(model, monkeypatch):
    model.verify("generate", "generate_until")
    call = model.call

    def spelled_out(signature, tensors):
        reply = call(signature, tensors)
        return reply | {"completion": reply["completion"] + b"</s>"}

    monkeypatch.setattr(model, "call", spelled_out)
    with pytest.raises(tfexport.VerificationError, match=r"generate \(completion\)"):
        model.verify("generate")
