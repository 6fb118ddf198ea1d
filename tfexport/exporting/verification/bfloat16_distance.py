"""Measures how far an export in bfloat16 is from its float32 reference, and bounds that."""

import numpy as np

from tfexport.errors import VerificationError
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.format.signatures import MAX_TOP_K
from tfexport.sources.references.expected import Answers
from tfexport.sources.references.parity import ask

# The highest mean KL divergence of a decoder's next-token distributions from the reference's.
MAX_KL = 0.01
# The lowest share of positions at which a decoder's likeliest token is the reference's.
MIN_TOP_1_AGREEMENT = 0.9
# The lowest cosine between an embedding and the reference's.
MIN_COSINE = 0.999
# Probabilities are raised to this, so that their logarithms are finite.
_MIN_PROBABILITY = 1e-6


def measure_distance(run: CheckRun) -> dict[str, float]:
    """Returns the lowest cosine of `embed`, and for a decoder the mean KL and top-1 agreement.

    Raises `VerificationError` if any of them is out of bounds.
    """
    pairs = [(row["embedding"], case["embedding"]) for case, row in run.answers("embed", "texts")]
    distance = {"cosine": min(a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs)}
    for case in run.expected.encoder.get("distance", ()):
        distance |= _decoder_distance(run, case)
    distance = {name: round(float(value), 6) for name, value in distance.items()}
    is_near = distance.get("kl", 0) <= MAX_KL and distance.get("top_1", 1) >= MIN_TOP_1_AGREEMENT
    if not (is_near and distance["cosine"] >= MIN_COSINE):
        figures = ", ".join(f"{name} {value:g}" for name, value in distance.items())
        raise VerificationError(
            f"In bfloat16, this model is too far from its reference: {figures}. The bounds are "
            f"cosine {MIN_COSINE}, kl {MAX_KL} and top_1 {MIN_TOP_1_AGREEMENT}.",
            "Use --dtype float32.",
        )
    return distance


def _decoder_distance(run: CheckRun, case: Answers) -> dict[str, float]:
    """Returns `kl` and `top_1` for one stored text, and the number of `tokens` that they cover.

    The KL is over the reference's likeliest tokens, with all others together as one more.
    """
    assert run.manifest.tokenizer
    k = min(MAX_TOP_K, run.manifest.tokenizer.vocabulary_size)
    reply = ask(run.served, "top_logprobs", [case["token_ids"]], k=k)
    served_ids, served_logprobs = (reply[name][0, 1:] for name in ("top_ids", "top_logprobs"))
    wanted_ids = np.array(case["top_ids"])
    is_same = wanted_ids[:, :, None] == served_ids[:, None]
    # A token that is not even among the export's likeliest counts as its last.
    matched_logprobs = np.where(
        is_same, served_logprobs[:, None], served_logprobs[:, None, -1:]
    ).max(2)
    p = _with_remainder(np.array(case["top_logprobs"], float))
    q = _with_remainder(np.array(matched_logprobs, float))
    kl = (p * np.log(p / q)).sum(1).mean()
    top_1 = (wanted_ids[:, 0] == served_ids[:, 0]).mean()
    return {"kl": max(kl, 0), "top_1": top_1, "tokens": len(served_ids)}


def _with_remainder(logprobs: np.ndarray) -> np.ndarray:
    """Turns log-probabilities `[tokens, k]` into `[tokens, k + 1]` probabilities that sum to 1."""
    probabilities = np.exp(logprobs)
    return np.column_stack([probabilities, 1 - probabilities.sum(1)]).clip(_MIN_PROBABILITY)
