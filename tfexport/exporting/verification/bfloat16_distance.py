"""How far an export in bfloat16 is from its float32 reference, and how far it may be."""

from typing import Any

import numpy as np

from tfexport.errors import VerificationError
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.format.signatures import MOST_TOP_K
from tfexport.sources.references.parity import ask

MOST_KL, LEAST_AGREEMENT, LEAST_COSINE = 0.01, 0.9, 0.999


def measure_distance(run: CheckRun) -> dict[str, float]:
    """The lowest cosine of `embed`, and for a decoder the mean KL and the top-1 agreement."""
    pairs = [(row["embedding"], case["embedding"]) for case, row in run.answers("embed", "texts")]
    found = {"cosine": min(a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs)}
    for case in run.expected.encoder.get("distance", ()):
        found |= _of_decoder(run, case)
    found = {name: round(float(value), 6) for name, value in found.items()}
    is_near = found.get("kl", 0) <= MOST_KL and found.get("top_1", 1) >= LEAST_AGREEMENT
    if not (is_near and found["cosine"] >= LEAST_COSINE):
        figures = ", ".join(f"{name} {value:g}" for name, value in found.items())
        raise VerificationError(
            f"In bfloat16, this model is too far from its reference: {figures}. The bounds are "
            f"cosine {LEAST_COSINE}, kl {MOST_KL} and top_1 {LEAST_AGREEMENT}. Use --dtype float32."
        )
    return found


def _of_decoder(run: CheckRun, case: dict[str, Any]) -> dict[str, float]:
    """The KL is over the reference's likeliest tokens, with all others as one more."""
    assert run.manifest.tokenizer
    k = min(MOST_TOP_K, run.manifest.tokenizer.vocabulary_size)
    reply = ask(run.served, "top_logprobs", [case["token_ids"]], k=k)
    ids, values = (reply[name][0, 1:] for name in ("top_ids", "top_logprobs"))
    wanted = np.array(case["top_ids"])
    is_same = wanted[:, :, None] == ids[:, None]
    # A token that is not even among the export's likeliest counts as its last.
    served = np.where(is_same, values[:, None], values[:, None, -1:]).max(2)
    p, q = (np.exp(np.array(x, float)) for x in (case["top_logprobs"], served))
    p, q = (np.column_stack([x, 1 - x.sum(1)]).clip(1e-6) for x in (p, q))
    kl = (p * np.log(p / q)).sum(1).mean()
    return {"kl": max(kl, 0), "top_1": (wanted[:, 0] == ids[:, 0]).mean(), "tokens": len(ids)}
