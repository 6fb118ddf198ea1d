"""What every signature promises about bad rows, padding and shapes."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import texts, tiny
from tests.support.bad_requests import codes, request
from tfexport.errors import ServerError
from tfexport.exporting.signatures.preprocess import padded_features
from tfexport.exporting.signatures.shared.row_errors import RowErrors
from tfexport.format import payloads
from tfexport.format.limits import Limits
from tfexport.format.signatures import SIGNATURES
from tfexport.tokenizer.input_template import FIRST, InputTemplate, slots

# The others are in test_encoder_signatures.py, test_real_tasks.py and test_own_models.py.
ALL = (
    *("align", "align_ids", "detokenize", "embed", "generate", "generate_ids", "info", "inspect"),
    *("generate_until", "generate_ids_until", "neighbours", "offsets", "pieces", "preprocess"),
    *("score", "score_ids", "serving_default", "tokenize", "top_logprobs"),
    *("complete", "complete_ids"),
)
ON_TEXT = [name for name in ALL if "text" in SIGNATURES[name].inputs and name != "info"]
ON_IDS = [name for name in ALL if "token_ids" in SIGNATURES[name].inputs]


@pytest.fixture(scope="module")
def model(tiny_client):
    """The client's own, so that each signature is prepared once."""
    tiny_client.tokenize([""])
    return tiny_client.model.transport._model


def assert_only_the_last_row_is_answered(reply, alone):
    for name in reply.keys() - {"error", "finish_reason"}:
        assert set(reply[name][:-1].ravel().tolist()) <= {0, b"", *[-1] * name.endswith("_group")}
        wanted, got = alone[name][0], reply[name][-1]
        got = got[: len(wanted)] if np.ndim(wanted) else got
        assert (
            got == pytest.approx(wanted, abs=1e-4) if "logprobs" in name else np.all(got == wanted)
        )
    if "finish_reason" in reply:
        assert set(reply["finish_reason"][:-1]) == {b"error"}


def test_inputs_and_outputs_are_the_documented_ones(model):
    ids, generated = {"token_ids", "length"}, {"completion", "prompt_length", "finish_reason"}
    options = {
        "max_new_tokens",
        "temperature",
        "top_k",
        "top_p",
        "repetition_penalty",
        "seed",
        "stop",
    }
    sides = {f"{a}_{b}" for a in ("student", "teacher") for b in ("ids", "length", "group")}
    groups = {"student_group", "teacher_group"}
    embedded = {"embedding", "distance_from_unknown", "truncated"}
    wanted = {
        "serving_default": ({"text"}, ids | generated),
        "info": ({"text"}, {"manifest"}),
        "tokenize": ({"text"}, ids),
        "offsets": ({"text"}, ids | {"start", "end"}),
        "detokenize": (ids, {"text", "text_bytes"}),
        "pieces": (ids, {"pieces"}),
        "preprocess": ({"text"}, {"token_ids", "padding_mask", "truncated"}),
        "align": ({"text"}, sides | {"group_end", "group_count"}),
        "align_ids": (sides - groups, groups | {"group_end", "group_count"}),
        "complete": ({"text", "options"}, ids | generated | {"truncated"}),
        "complete_ids": (ids | {"options"}, ids | generated),
        "generate": ({"text"} | options, ids | generated),
        "generate_ids": (ids | options, ids | generated),
        "generate_until": ({"text"} | options, ids | generated),
        "generate_ids_until": (ids | options, ids | generated),
        "score": ({"text"}, ids | {"logprobs", "scored_from"}),
        "score_ids": (ids, {"logprobs", "scored_from"}),
        "top_logprobs": (ids | {"k"}, {"top_ids", "top_logprobs", "logprobs", "scored_from"}),
        "embed": ({"text"}, embedded),
        "inspect": ({"text"}, embedded | ids | {"token_embeddings"}),
        "neighbours": (ids, {"neighbour_ids", "similarity"}),
    }
    found = {
        name: (set(signature.inputs), set(signature.outputs))
        for name, signature in model.signatures.items()
        if not name.startswith("__")
    }
    assert found == {name: (ins, outs | {"error"}) for name, (ins, outs) in wanted.items()}


@pytest.mark.parametrize("name", ON_TEXT)
def test_bad_text_fails_its_own_row(model, name):
    reply = model.call(name, request(name, [b"secret\xff", "\ud800", "a" * 20_001, "Hello"]))
    assert codes(reply) == ["invalid_utf8", "invalid_utf8", "text_too_long", ""]
    assert b"secret" not in reply["error"][0]
    assert_only_the_last_row_is_answered(reply, model.call(name, request(name, ["Hello"])))


@pytest.mark.parametrize("name", ON_IDS)
def test_bad_ids_fail_their_own_row(model, name):
    tensors = request(name, [[1, -1], [2**31 - 1], [601], [1], [1], [7, 8, -5]])
    tensors["length"][3:] = -1, 4, 2
    reply = model.call(name, tensors)
    assert codes(reply) == ["invalid_id"] * 3 + ["invalid_length"] * 2 + [""]
    assert_only_the_last_row_is_answered(reply, model.call(name, request(name, [[7, 8]])))


@pytest.mark.parametrize("name", ALL)
def test_empty_batches_and_empty_rows(model, name):
    assert {len(values) for values in model.call(name, request(name, [])).values()} == {0}
    tensors = request(name, [""] if "text" in SIGNATURES[name].inputs else [[]])
    tensors |= {key: values[:, :0] for key, values in tensors.items() if values.ndim == 2}
    needs_token = name.startswith(("generate_ids", "complete_ids"))
    assert codes(model.call(name, tensors)) == ["empty_prompt" if needs_token else ""]


@pytest.mark.parametrize("name", ALL)
def test_wrong_shapes_are_refused(model, name):
    good = request(name, ["a", "b"] if "text" in SIGNATURES[name].inputs else [[1], [2]])
    last = list(good)[-1]
    wrong = [good[last][:, None], good[last][:1].reshape(())] + [good[last][:1]] * (len(good) > 1)
    for values in wrong:
        with pytest.raises(ServerError, match="invalid_shape"):
            model.call(name, good | {last: values})


def test_preprocess_equals_the_preprocessor(tiny_client, tiny_model):
    rows = [texts.prose()[:size] for size in range(70)]
    wanted = tiny_model.preprocessor(rows)[0]
    got = tiny_client.preprocess(rows)
    for name in ("token_ids", "padding_mask"):
        assert [row[name] for row in got] == np.asarray(wanted[name]).tolist()
    lengths = [len(ids) for ids in tiny_model.preprocessor.tokenizer(rows)]
    assert [row["truncated"] for row in got] == [length > 15 for length in lengths]
    assert {14, 15, 16} <= set(lengths)


def test_a_kept_suffix_survives_truncation():
    errors = RowErrors(tf.zeros(2), Limits(64, 100))
    reply = padded_features(
        errors,
        (tf.range(10, 15), tf.constant([0, 1, 5])),
        InputTemplate(slots([1, FIRST, 2]), length=4, pad_id=9),
    )
    assert reply["token_ids"].numpy().tolist() == [[1, 10, 2, 9], [1, 11, 12, 2]]
    assert reply["truncated"].numpy().tolist() == [False, True]


def test_the_longest_rows_fail_at_the_output_limit():
    reply = RowErrors(tf.zeros(3), Limits(64, 9)).ids_reply(tf.range(8), tf.constant([0, 1, 5, 8]))
    assert codes({"error": reply["error"].numpy()}) == ["", "output_too_large", ""]
    assert reply["token_ids"].numpy().tolist() == [[0, 0, 0], [0, 0, 0], [5, 6, 7]]


def test_a_cut_character_is_valid_text_and_exact_bytes(gpt2):
    assert gpt2.detokenize([[47249], [47249, 222]]) == ["\ufffd", "😀"]
    assert gpt2.detokenize_bytes([[47249]]) == [b"\xf0\x9f\x98"]
    assert gpt2.pieces([[15496, 995, 50256]]) == [["Hello", "Ġworld", "<|endoftext|>"]]


def test_fixed_width_outputs_keep_to_the_limit(model):
    reply = padded_features(
        RowErrors(tf.zeros(3), Limits(64, 9)), (tf.range(3), tf.range(4)), InputTemplate(length=4)
    )
    assert reply["token_ids"].shape == (3, 0)
    assert codes({"error": reply["error"].numpy()}) == ["output_too_large"] * 3
    reply = model.call("info", request("info", [""] * 20_000))
    assert (set(reply["manifest"]), set(codes(reply))) == ({b""}, {"output_too_large"})


def test_python_can_load_an_export_too(tiny_out, model):
    loaded = tf.saved_model.load(tiny_out / "1")
    reply = loaded.signatures["tokenize"](text=tf.constant(rows := ["The fox", "é " * 900]))
    got = payloads.trimmed(reply["token_ids"].numpy(), reply["length"].numpy())
    assert got == tiny.tokenizer()(rows)
    given = payloads.request("generate", ["The fox"], max_new_tokens=5)
    reply = loaded.signatures["generate"](**{name: tf.constant(x) for name, x in given.items()})
    assert (
        reply["token_ids"].numpy().tolist() == model.call("generate", given)["token_ids"].tolist()
    )


def test_the_tokenizer_stays_on_the_cpu_and_the_weights_are_free(model):
    ops = [op for op in model._session.graph.get_operations() if op.type == "VarHandleOp"]
    # Strings are on the CPU in any case.
    ops = [op for op in ops if op.get_attr("dtype") != tf.string]
    # So are the options of the rows that generate, and the scores of their beams.
    shapes = {op: tf.TensorShape(op.get_attr("shape")).as_list() for op in ops}
    state = [], [None], [None, None]
    ops = [op for op in ops if op.get_attr("dtype").is_integer or shapes[op] not in state]
    devices = {(op.get_attr("dtype").is_floating, op.device) for op in ops}
    assert devices == {(False, "/device:CPU:0"), (True, "")}
