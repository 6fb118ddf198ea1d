"""Exports a tiny model on the traced graph, and compares it with PyTorch on texts of its own."""

import re
import subprocess
import tempfile
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoTokenizer

import tfexport
from tests.support import model_types
from tests.support.commands import ROOT
from tfexport.client.in_process import LocalTransport
from tfexport.errors import brief
from tfexport.exporting.verification.op_audit import audit
from tfexport.serve.frontend.upstream import Upstream

# Their lengths differ, and the last passes the tiny models' sliding windows.
TEXTS = ["Hi", "What a day it was", "Zürich, 1984: the quick brown fox left."]
NEW_TOKENS = 18
SIGNATURES = {"masked": ["fill_mask"], "causal": ["generate"], "seq2seq": ["generate"]}
TABLE = ROOT / "docs/reference/model-types.md"
TITLES = {
    "masked": "Masked language models",
    "causal": "Causal language models",
    "seq2seq": "Sequence-to-sequence models",
}


def published_outcomes():
    """Whether each kind and type exports, as the docs' table says."""
    outcomes = {}
    for kind, title in TITLES.items():
        section = TABLE.read_text().partition(f"## {title}")[2].partition("\n## ")[0]
        exported, _, refused = section.partition("| Not exported")
        outcomes |= {(kind, name): True for name in re.findall("`(.+?)`", exported)}
        outcomes |= {(kind, name): False for name in re.findall(r"\n\| `(.+?)`", refused)}
    return outcomes


def assert_generates_as_pytorch(client, model, tokenizer, texts=TEXTS, new_tokens=NEW_TOKENS):
    """The rows share a batch here, and each runs alone there. They may part only at a tie."""
    for text, row in zip(texts, client.generate(texts, max_new_tokens=new_tokens), strict=True):
        ids = tokenizer(text, return_tensors="pt").input_ids
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=new_tokens,
            do_sample=False,
            output_scores=True,
            return_dict_in_generate=True,
        )
        wanted = output.sequences[0, -len(output.scores) :].tolist()
        got = row.token_ids + [tokenizer.eos_token_id] * (len(row.token_ids) < new_tokens)
        step = next((i for i, (a, b) in enumerate(zip(got, wanted, strict=False)) if a != b), None)
        if step is None:
            assert got == wanted, (text, got, wanted)
        else:
            scores = output.scores[step][0]
            assert scores[wanted[step]] - scores[got[step]] < 1e-3, (text, got, wanted)


def assert_fills_masks_as_pytorch(client, model, tokenizer):
    texts = [f"{text}{tokenizer.mask_token}." for text in TEXTS]
    for text, row in zip(texts, client.fill_mask(texts), strict=True):
        ids = tokenizer(text, return_tensors="pt").input_ids
        with torch.no_grad():
            logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
        wanted = logits[0, : ids.shape[1]][ids[0] == tokenizer.mask_token_id][0].softmax(0)
        assert np.allclose(row.probabilities[0], wanted.topk(5).values, atol=1e-4), text
        assert np.allclose(row.probabilities[0], wanted[row.top_ids[0]], atol=1e-4), text


class TfServing:
    """A stock server with default flags, which listens on a socket file and on no port.

    While it is open, it takes the place of an export's checking process, and of a folder's model.
    """

    def __enter__(self):
        self._stack = stack = ExitStack()
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (home / "config").write_text("model_config_list {}")
        flags = (
            "--port=0",
            f"--grpc_socket_path={home}/socket",
            f"--model_config_file={home}/config",
        )
        server = subprocess.Popen(["tensorflow_model_server", *flags], stderr=subprocess.DEVNULL)
        stack.enter_context(server)
        stack.callback(server.kill)
        self._upstream = Upstream(f"unix:{home}/socket", home)
        self._upstream.wait_until_up()
        checking_process = "tfexport.exporting.export.ServingSubprocess"
        stack.enter_context(patch(checking_process, lambda: nullcontext(self)))
        stack.enter_context(patch.object(LocalTransport, "model", lambda _: self._model))
        return self

    def __exit__(self, *_):
        self._stack.close()

    def open(self, folder, allow_mutable_tables):
        self._model = None
        self._model = self._upstream.load(folder)
        return audit(folder).ops

    def call(self, signature, tensors):
        return self._model.call(signature, tensors)


def export_and_compare(home, model_type, kind):
    """Returns the outcome: `exported`, `refused`, `untried` or `wrong`."""
    started = time.monotonic()
    try:
        model = model_types.write_folder(home / "source", model_type, kind)
    except Exception as error:
        return {"outcome": "untried", "reason": f"No tiny model could be made: {brief(error)}"}
    try:
        with model_types.pytorch_in_this_process():
            options = {"signatures": SIGNATURES[kind], "max_new_tokens": 2, "max_text_bytes": 512}
            report = tfexport.export(home / "source", home / "out", graph="traced", **options)
    except tfexport.TfexportError as error:
        reason = error.reason.partition(" since ")[2] or error.reason
        return {"outcome": "refused", "reason": brief(reason[0].upper() + reason[1:])}
    result = {
        "outcome": "exported",
        "stepping": report.manifest.graph.stepping,
        "is_lowered": any("window is lowered" in text for text in report.warnings),
    }
    compare = assert_fills_masks_as_pytorch if kind == "masked" else assert_generates_as_pytorch
    try:
        with tfexport.Client(report.path) as client:
            compare(client, model, AutoTokenizer.from_pretrained(home / "source"))
    except (AssertionError, tfexport.TfexportError) as error:
        result = {"outcome": "wrong", "reason": brief(error)}
    return result | {"seconds": round(time.monotonic() - started)}
