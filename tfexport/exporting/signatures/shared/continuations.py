"""Records a reference's greedy continuations, and checks replies of `generate` against them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.tolerances import FLOAT32, Rounding
from tfexport.format.payloads import Tensors, trimmed
from tfexport.models.decoding.settings import GenerationSettings
from tfexport.sources.references.expected import Continuation
from tfexport.sources.references.parity import require

# A continuation stores this many of the likeliest tokens at each step.
_STORED_TOP_K = 4


def greedy_continuation(
    prompt: list[int], draft: list[int], choice_scores: np.ndarray, score_logprobs: np.ndarray
) -> Continuation:
    """Returns the greedy choices after `prompt`, up to and with the first that leaves `draft`.

    Both arrays are `[len(draft) + 1, vocabulary]`. Each token is chosen by `choice_scores`, and
    `score_logprobs` has the log-probabilities that `score` must give.
    """
    case = Continuation(prompt, ids=[], logprobs=[], runners_up=[], margins=[])
    steps = zip(choice_scores, score_logprobs, [*draft, None], strict=True)
    for scores, logprobs, drafted in steps:
        best, second = _highest(scores, 2).tolist()
        top_ids = _highest(logprobs, _STORED_TOP_K)
        case.ids.append(best)
        case.logprobs.append(float(logprobs[best]))
        case.runners_up.append(second)
        case.margins.append(float(scores[best] - scores[second]))
        case.top_ids.append(top_ids.tolist())
        case.top_logprobs.append(logprobs[top_ids].tolist())
        if best != drafted:
            break
    return case


def _highest(scores: np.ndarray, count: int) -> np.ndarray:
    """Returns the ids of the `count` highest `scores` `[vocabulary]`. The lower id wins a tie."""
    return tf.math.top_k(scores, min(count, len(scores))).indices.numpy()


def agreed_ids(
    wanted: Continuation, got: list[int], end_ids: Sequence[int], rounding: Rounding = FLOAT32
) -> list[int]:
    """Returns the ids that `got` must equal, which are the reference's without an end token.

    If `got` first leaves them for a token that ties with the reference's within rounding, it is
    right too, and is returned itself.
    """

    def as_served(id_: int) -> int | None:
        # A reply has no end token. It just stops there.
        return None if id_ in end_ids else id_

    for step, wanted_id in enumerate(wanted.ids):
        got_id = got[step] if step < len(got) else None
        if got_id == as_served(wanted_id):
            continue
        gaps = {wanted.runners_up[step]: wanted.margins[step]}
        if wanted.top_ids and rounding != FLOAT32:
            logprobs = np.array(wanted.top_logprobs[step])
            gaps |= dict(zip(wanted.top_ids[step], logprobs[0] - logprobs, strict=True))
        tied = [as_served(rival) for rival, gap in gaps.items() if gap < rounding.logits]
        if got_id in tied:
            return got
        break
    return [id_ for id_ in wanted.ids if id_ not in end_ids]


def with_text(case: Continuation, settings: GenerationSettings, is_seq2seq: bool) -> Continuation:
    """Adds the text that Python decodes. A decoder's is what the new ids add to its prompt's."""
    assert settings.decode
    prompt = [] if is_seq2seq else case.prompt
    before = settings.decode(prompt)
    whole = settings.decode([*prompt, *(id_ for id_ in case.ids if id_ not in settings.end_ids)])
    # Libraries differ in how many replacement characters they give for invalid UTF-8.
    is_comparable = whole.startswith(before) and "\ufffd" not in whole
    return replace(case, text=whole[len(before) :]) if is_comparable else case


def require_continuations(
    run: CheckRun,
    signature: str,
    cases: Mapping[str, Continuation],
    reply: Tensors,
    max_new_tokens: int | None = None,
) -> None:
    """Raises `VerificationError` unless `reply` has the prompts' lengths, ids and texts.

    `reply` has a row for each of `cases`, and its `token_ids` are `[cases, tokens]`, with at most
    `max_new_tokens` in a row.
    """
    assert run.manifest.model
    end_ids = run.manifest.model.end_ids
    rows = trimmed(reply["token_ids"], reply["length"])
    for row, ((text, case), got) in enumerate(zip(cases.items(), rows, strict=True)):
        require(f"{signature} (prompt_length)", text, reply["prompt_length"][row], len(case.prompt))
        start = got[: len(case.ids)]
        wanted = agreed_ids(case, start, end_ids, run.rounding)[:max_new_tokens]
        require(signature, text, start, wanted)
        if case.text is not None and got == [id_ for id_ in case.ids if id_ not in end_ids]:
            completion = bytes(reply["completion"][row]).decode()
            require(f"{signature} (completion)", text, completion, case.text)
