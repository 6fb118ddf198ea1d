"""A reference's greedy continuations, and how a reply of `generate` is held to them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.tolerances import FLOAT32, Rounding
from tfexport.format.signatures import Tensors, trimmed
from tfexport.models.decoding.settings import GenerationSettings
from tfexport.sources.references.expected import Continuation
from tfexport.sources.references.parity import require


def greedy(
    prompt: list[int], draft: list[int], table: np.ndarray, scored: np.ndarray
) -> Continuation:
    """The choices of `table`, up to and with the first that leaves the draft.

    `scored` has the log-probabilities that `score` must give.
    """
    found = Continuation(prompt, [], [], [], [])
    for scores, logprobs, drafted in zip(table, scored, [*draft, None], strict=True):
        best, second = np.argsort(-scores, kind="stable")[:2].tolist()
        found.ids.append(best)
        found.logprobs.append(float(logprobs[best]))
        found.runners_up.append(second)
        found.margins.append(float(scores[best] - scores[second]))
        found.top_ids.append((top := np.argsort(-logprobs, kind="stable")[:4]).tolist())
        found.top_logprobs.append(logprobs[top].tolist())
        if best != drafted:
            break
    return found


def agreed_ids(
    wanted: Continuation, got: list[int], end_ids: Sequence[int], rounding: Rounding = FLOAT32
) -> list[int]:
    """The reference's ids, following `got` from a step where the likeliest tie within rounding."""
    for step, id_ in enumerate(wanted.ids):
        ours = got[step] if step < len(got) else None
        if ours != (None if id_ in end_ids else id_):
            gaps = {wanted.runners_up[step]: wanted.margins[step]}
            if wanted.top_ids and rounding != FLOAT32:
                values = np.array(wanted.top_logprobs[step])
                gaps |= dict(zip(wanted.top_ids[step], values[0] - values, strict=True))
            tied = (rival for rival, gap in gaps.items() if gap < rounding.logits)
            if ours in (None if rival in end_ids else rival for rival in tied):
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


def compare(
    run: CheckRun,
    signature: str,
    cases: Mapping[str, Continuation],
    reply: Tensors,
    most: int | None = None,
) -> None:
    """`reply` has a row for each of `cases`, with at most `most` new tokens."""
    assert run.manifest.model
    end_ids, rows = run.manifest.model.end_ids, trimmed(reply["token_ids"], reply["length"])
    for row, ((text, case), got) in enumerate(zip(cases.items(), rows, strict=True)):
        require(f"{signature} (prompt_length)", text, reply["prompt_length"][row], len(case.prompt))
        start = got[: len(case.ids)]
        require(signature, text, start, agreed_ids(case, start, end_ids, run.rounding)[:most])
        if case.text is not None and got == [id_ for id_ in case.ids if id_ not in end_ids]:
            completion = bytes(reply["completion"][row]).decode()
            require(f"{signature} (completion)", text, completion, case.text)
