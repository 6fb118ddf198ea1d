"""Finds what a stock TF-Serving, with default flags, would refuse in a SavedModel."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.framework import op_def_registry

# The tensorflow-text ops that TF-Serving 2.20 links.
TEXT_OPS = frozenset(
    [
        *("CaseFoldUTF8", "ConstrainedSequence", "FastBertNormalize", "FindSourceOffsets"),
        *("FastWordpieceTokenizeWithOffsets", "MaxSpanningTree", "NormalizeUTF8", "RougeL"),
        *("NormalizeUTF8WithOffsetsMap", "PhraseTokenize", "RegexSplitWithOffsets"),
        *("SentenceFragments", "SentenceFragmentsV2", "SentencepieceOp", "TokenizerFromLogits"),
        *("SentencepieceDetokenizeOp", "SentencepieceIdToStringOp", "SentencepieceStringToIdOp"),
        *("SentencepieceTokenizeOp", "SentencepieceTokenizeWithOffsetsOp"),
        *("SentencepieceVocabSizeOp", "SplitMergeTokenizeWithOffsets"),
        *("UnicodeScriptTokenizeWithOffsets", "WhitespaceTokenizeWithOffsets"),
        "WordpieceTokenizeWithOffsets",
        *("TFText>BoiseTagsToOffsets", "TFText>ByteSplitByOffsets", "TFText>ByteSplitWithOffsets"),
        *("TFText>FastSentencepieceDetokenize", "TFText>FastSentencepieceTokenize"),
        *("TFText>FastWordpieceDetokenize", "TFText>NgramsStringJoin", "TFText>PhraseDetokenize"),
        *("TFText>OffsetsToBoiseTags", "TFText>RoundRobinGenerateMasks", "TFText>RoundRobinTrim"),
        *("TFText>Utf8Binarize", "TFText>WhitespaceTokenizeWithOffsetsV2"),
    ]
)
_MUTABLE_TABLE_OP = re.compile("Mutable.*Table|LookupTable(Insert|Remove)")


class Audit(NamedTuple):
    """Lists the ops that a SavedModel uses, and each reason why a server would refuse it."""

    ops: list[str]
    problems: list[str]


def audit(folder: Path, allow_mutable_tables: bool = False) -> Audit:
    """Returns the ops and the problems of the SavedModel in `folder`, without loading it.

    Run this before any op library is loaded, so that only core ops count as registered.
    """
    try:
        model = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
        (meta_graph,) = model.meta_graphs
    except (OSError, DecodeError, ValueError):
        return Audit([], ["saved_model.pb is missing or damaged"])
    graph = meta_graph.graph_def
    functions = list(graph.library.function)
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    ops = sorted({node.op for node in nodes} - {f.signature.name for f in functions})

    problems = [f"{op} {fault}" for op in ops if (fault := _fault(op, allow_mutable_tables))]
    if any(_must_compile(item) for item in (*nodes, *functions)):
        problems.append("a function has jit_compile=True, and XLA is off")
    problems += [
        f"the output {name} of {key} is ragged or sparse"
        for key, signature in meta_graph.signature_def.items()
        for name, info in signature.outputs.items()
        if not info.name
    ]
    return Audit(ops, problems)


def _must_compile(item: Any) -> bool:
    """Tells whether a node or a function was made with `jit_compile=True`."""
    return "_XlaMustCompile" in item.attr and item.attr["_XlaMustCompile"].b


def _fault(op: str, allow_mutable_tables: bool) -> str | None:
    """Returns why a server would refuse `op`, as words that follow its name, or else None."""
    if op.lstrip("_").startswith("Xla"):
        return "needs XLA, which is off"
    if "PyFunc" in op:
        return "needs Python"
    if _MUTABLE_TABLE_OP.search(op) and not allow_mutable_tables:
        return "keeps a mutable table"
    if op not in TEXT_OPS and op_def_registry.get(op) is None:
        return "is not linked into TF-Serving"
    return None
