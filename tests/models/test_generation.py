"""Tests the options of `generate`, and `score`, on the tiny LoRA-tuned model."""

import numpy as np
import pytest

import tfexport
from tests.support.models import assert_greedy, log_probabilities
from tfexport.format import payloads
from tfexport.format.signatures import SIGNATURES

END, WINDOW = 600, 1100


def prompts_of(*lengths):
    generator = np.random.default_rng(sum(lengths))
    return [generator.integers(0, END, length).tolist() for length in lengths]


def test_the_tuning_reached_the_export(tiny_model):
    updates = [w for w in tiny_model.backbone.trainable_weights if w.name == "lora_kernel_b"]
    assert updates and all(np.abs(update.numpy()).max() > 0.01 for update in updates)


@pytest.mark.parametrize(
    "lengths", [[1], [1000], [5, 1], [1000, *[1, 5, 17, 530] * 8], [3] * 70], ids=lambda x: len(x)
)
def test_greedy_in_any_batch(tiny_client, tiny_model, lengths):
    prompts = prompts_of(*lengths)
    steps = [(60, 1, 7, 100)[row % 4] for row in range(len(prompts))]
    results = tiny_client.generate_ids(prompts, max_new_tokens=steps)
    assert_greedy(tiny_model.backbone, prompts, results, [END])
    for result, length, wanted in zip(results, lengths, steps, strict=True):
        assert result.prompt_length == length
        assert (len(result.token_ids) == wanted) == (result.finish_reason == "length")


def test_text_is_framed_as_the_preprocessor_frames_it(tiny_client, tiny_model):
    rows = ["", "Hello there"]
    framed = tiny_model.preprocessor.generate_preprocess(rows)
    ids, masks = (np.asarray(framed[name]) for name in ("token_ids", "padding_mask"))
    prompts = [row[mask].tolist() for row, mask in zip(ids, masks, strict=True)]
    results = tiny_client.serving_default(rows)
    assert results == tiny_client.generate_ids(prompts, max_new_tokens=8)
    wanted = tiny_model.preprocessor.tokenizer.detokenize([result.token_ids for result in results])
    assert [result.completion for result in results] == wanted


def test_the_window_is_never_cut_silently(tiny_client):
    results = tiny_client.generate_ids(
        prompts_of(WINDOW - 2, WINDOW, 3), max_new_tokens=[2**31 - 1, 5, 0]
    )
    assert [len(result.token_ids) for result in results] == [2, 0, 0]
    assert {result.finish_reason for result in results} == {"length"}
    ids = prompts_of(1, WINDOW + 1)
    texts = ["a", "\x01" * WINDOW]
    for method, rows in [
        (tiny_client.generate_ids, ids),
        (tiny_client.score_ids, ids),
        (tiny_client.generate, texts),
        (tiny_client.score, texts),
    ]:
        with pytest.raises(tfexport.RowError, match="Row 1: prompt_too_long"):
            method(rows)


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("max_new_tokens", [-1]),
        ("temperature", [-0.1, np.nan, np.inf]),
        ("top_k", [-1]),
        ("top_p", [0, 1.01, np.nan]),
        ("repetition_penalty", [0, -1, np.nan, np.inf]),
        ("stop", [b"\xff", "x" * 1025]),
    ],
)
def test_an_option_out_of_range_fails_its_row(tiny_client, name, bad):
    good = (SIGNATURES["generate"].options | {"max_new_tokens": 4})[name]
    options = {"max_new_tokens": 4, name: [*bad, good]}
    request = payloads.request("generate", ["Hi"] * (len(bad) + 1), **options)
    reply = tiny_client.model.transport.call("generate", request)
    assert all(
        error.startswith(f"invalid_option: {name}".encode()) for error in reply["error"][:-1]
    )
    assert (
        reply["token_ids"][-1].tolist()
        == tiny_client.generate(["Hi"], max_new_tokens=4)[0].token_ids
    )


def distribution(logits, seen, temperature=1.0, top_k=0, top_p=1.0, repetition_penalty=1.0):
    """Returns the probabilities `[vocab_size]` with which the next token should be sampled."""
    scores = logits.astype(float)
    for id_ in set(seen):
        scores[id_] *= repetition_penalty if scores[id_] < 0 else 1 / repetition_penalty
    order = np.argsort(-scores)[: top_k or None]
    probs = np.exp((scores[order] - scores.max()) / temperature)
    probs /= probs.sum()
    kept = np.cumsum(probs) - probs < top_p
    result = np.zeros(len(scores))
    result[order[kept]] = probs[kept] / probs[kept].sum()
    return result


def next_logits(backbone, ids):
    """Returns KerasHub's logits `[vocab_size]` for the token after `ids`."""
    hidden = backbone({"token_ids": np.array([ids]), "padding_mask": np.ones((1, len(ids)), int)})
    return backbone.token_embedding(hidden, reverse=True)[0, -1].numpy()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.3},
        {"temperature": 2.0, "top_k": 5},
        {"temperature": 0.5, "top_p": 0.5},
        {"temperature": 0.7, "top_k": 12, "top_p": 0.7, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_sampled_frequencies(tiny_client, tiny_model, options):
    draws = 4000
    prompt = [5, 6]
    prompt += np.argsort(-next_logits(tiny_model.backbone, prompt))[:3].tolist()
    probs = distribution(next_logits(tiny_model.backbone, prompt), prompt, **options)
    results = tiny_client.generate_ids(
        [prompt] * draws, max_new_tokens=1, seed=range(draws), **options
    )
    counts = np.bincount(
        [(result.token_ids or [END])[0] for result in results], minlength=len(probs)
    )
    assert not counts[probs == 0].any()
    # Chi-squared, with the rare tokens as one class; the bound is four standard deviations.
    common = probs * draws >= 5
    seen, wanted = (np.append(x[common], x[~common].sum()) for x in (counts, probs * draws))
    statistic = ((seen - wanted) ** 2 / np.maximum(wanted, 1e-9)).sum()
    assert common.sum() > 1 and statistic < common.sum() + 4 * np.sqrt(2 * common.sum())


def test_the_penalty_covers_prompt_and_completion(tiny_client, tiny_model):
    (result,) = tiny_client.generate_ids([[5, 6]], max_new_tokens=12, repetition_penalty=3)
    ids = [5, 6]
    for _ in range(12):
        logits = next_logits(tiny_model.backbone, ids)
        ids.append(int(distribution(logits, ids, repetition_penalty=3).argmax()))
    assert result.token_ids == ids[2 : [*ids, END].index(END)]
    assert result != tiny_client.generate_ids([[5, 6]], max_new_tokens=12)[0]


def test_seeds(tiny_client):
    options = {"temperature": 1, "max_new_tokens": 60}
    (alone,) = tiny_client.generate(["Hi"], seed=7, **options)
    rows = ["a longer neighbour", "Hi", "Hi", "Hi", "Hi"]
    together = tiny_client.generate(rows, seed=[1, 7, 8, -1, -1], **options)
    assert together[1] == alone
    again = tiny_client.generate(rows, seed=[1, 7, 8, -1, -1], **options)
    assert len({tuple(result.token_ids) for result in together + again}) == 7


def test_extreme_options_are_greedy(tiny_client):
    results = tiny_client.generate(
        ["Hi"] * 5,
        temperature=[0, 1e-30, 1, 1, 1e-6],
        top_k=[0, 0, 1, 0, 2**31 - 1],
        top_p=[1, 1, 1, 1e-30, 0.999999],
        seed=0,
        max_new_tokens=5,
    )
    assert results[1:] == [results[0]] * 4


def test_the_end_token_stops_a_row_and_is_left_out(tiny_client):
    results = tiny_client.generate(["a"] * 40, temperature=100, seed=range(40), max_new_tokens=100)
    assert {result.finish_reason for result in results} == {"stop", "length"}
    assert all(
        (result.finish_reason == "stop") == (len(result.token_ids) < 100) for result in results
    )
    assert not any(END in result.token_ids for result in results)
    # Random bytes, and so characters that are cut.
    wanted = tiny_client.detokenize_bytes([result.token_ids for result in results])
    assert [result.completion for result in results] == [
        data.decode(errors="replace") for data in wanted
    ]


def test_the_first_of_several_stop_strings_ends_a_row(tiny_client):
    options = {"max_new_tokens": 40, "repetition_penalty": 3.0}
    (whole,) = tiny_client.generate(["The"], **options)
    letters = list(dict.fromkeys(x for x in whole.completion if x.isascii()))
    lists = [letters[:0:-1][-16:], [letters[-1], "\0zz"], [], ["\0zz", "zz\0"]]
    ids = tiny_client.tokenize(["The"])[0]
    prompt = tiny_client.info()["model"]["prompt_prefix"] + ids
    for results in (
        tiny_client.generate(["The"] * 4, stop_strings=lists, **options),
        tiny_client.generate_ids([prompt] * 4, stop_strings=lists, **options),
    ):
        for stops, row in zip(lists, results, strict=True):
            offsets = [whole.completion.index(x) for x in stops if x in whole.completion]
            assert row.completion == whole.completion[: min(offsets, default=None)]
    (both,) = tiny_client.generate(["The"], stop=letters[1], stop_strings=letters[2:4], **options)
    assert both.completion == whole.completion.partition(letters[1])[0]
    with pytest.raises(tfexport.RowError, match="may have 16 stop strings"):
        tiny_client.generate(["The"], stop_strings=list("abcdefghijklmnopq"))


def test_stop_strings_at_every_position(gpt2):
    options = {"max_new_tokens": 8}
    (whole,) = gpt2.generate(["The capital of France is"], **options)
    text = whole.completion
    pieces = gpt2.detokenize([[id_] for id_ in whole.token_ids])
    stops = [text[i : i + size] for i in range(0, len(text) - 7, 3) for size in (1, 7)]
    results = gpt2.generate(
        ["The capital of France is"] * (len(stops) + 1), stop=[*stops, "zz"], **options
    )
    assert results[-1] == whole
    for stop, result in zip(stops, results, strict=False):
        assert (result.completion, result.finish_reason) == (text[: text.index(stop)], "stop")
        starts = [len("".join(pieces[:i])) for i in range(len(pieces))]
        assert (
            result.token_ids == whole.token_ids[: sum(start < text.index(stop) for start in starts)]
        )


def test_top_logprobs(tiny_client, tiny_model):
    rows = prompts_of(1, 2, 300, 5, 40)
    ks = [3, 1, 7, 256, 2]
    empty, *results = tiny_client.top_logprobs([[], *rows], k=[1, *ks])
    assert empty.top_ids == []
    for row, k, got, table in zip(
        rows, ks, results, log_probabilities(tiny_model.backbone, rows), strict=True
    ):
        table = table[: len(row) - 1]
        ids = np.array(got.top_ids)
        values = np.array(got.top_logprobs)
        assert ids.shape == (len(row), k) and not ids[0].any() and not values[0].any()
        assert values[1:] == pytest.approx(-np.sort(-table)[:, :k], abs=1e-3)
        assert np.take_along_axis(table, ids[1:], 1) == pytest.approx(values[1:], abs=1e-3)
        assert got.logprobs[1:] == pytest.approx(table[np.arange(len(table)), row[1:]], abs=1e-3)
    for k in 0, 257:
        with pytest.raises(tfexport.RowError, match="invalid_option: k must be from 1 to 256"):
            tiny_client.top_logprobs(rows, k=k)


def test_scores(tiny_client, tiny_model):
    rows = prompts_of(1, 2, 700, 5, WINDOW, 40)
    scores = tiny_client.score_ids([[], *rows])
    assert scores[0].logprobs == []
    for row, got, table in zip(
        rows, scores[1:], log_probabilities(tiny_model.backbone, rows), strict=True
    ):
        assert got.scored_from == 1
        assert got.logprobs == pytest.approx(
            [0, *table[np.arange(len(row) - 1), row[1:]]], abs=1e-3
        )

    (by_text,) = tiny_client.score(["Hello there"])
    assert [by_text.token_ids] == tiny_model.preprocessor.tokenizer(["Hello there"])
    (by_ids,) = tiny_client.score_ids([[END, *by_text.token_ids]])
    assert (by_text.scored_from, by_text.logprobs) == (
        0,
        pytest.approx(by_ids.logprobs[1:], abs=1e-4),
    )
