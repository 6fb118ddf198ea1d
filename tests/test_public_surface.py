"""What users' programs are written against. These may grow, but nothing here may change.

The signatures' inputs and outputs are pinned in tests/exporting/signatures/test_signatures.py.
"""

import inspect
from dataclasses import fields

import typer.main

import tfexport
from tfexport.cli.app import app
from tfexport.format.signatures import SIGNATURES

COMMANDS = {
    "export": "source out --match --teacher --teacher-match --tokenizer-only --cache "
    "--special-tokens --sequence-length --max-new-tokens --max-text-bytes --max-rows "
    "--max-request-bytes --max-output-elements --new-token-limit --max-model-tokens "
    "--max-reply-values --context-window --hub "
    "--model-version --revision --graph --preprocessor --require-compatible --labels "
    "--no-answer --dtype --speculation --signatures --backbone-only --ignore-remote-code "
    "--allow-breaking --chat-template --ignore-generation-config --source-language "
    "--target-language --corpus --column --encoding --delimiter --json --verbose -v",
    "verify": "out --corpus --column --encoding --delimiter --server --gpu "
    "--ca-cert --json --verbose -v",
    "show": "target --ca-cert --json --verbose -v",
    "serve": "out --name --engine --host --port --rest-port --all-versions --label --json "
    "--verbose -v",
    "bundle": "out folder --name --all-versions --label --force --gateway --image --json "
    "--verbose -v",
    "gateway": "target --name --host --port --max-body-bytes --max-reply-bytes "
    "--max-in-flight --truncate --allow-no-key --allowed-host --metrics-port --ca-cert --json "
    "--verbose -v",
    "apply": "target signature --dataset --out --format --keep --config --split --column --limit "
    "--encoding --delimiter --no-header --input-column --input --max-new-tokens --temperature "
    "--top-k --top-p --repetition-penalty --seed --stop --num-beams --truncation --option "
    "--chat --system --template-argument "
    "--aggregation --overlap --max-tokens --prompt-name --truncate-dim --top-n --k --labels "
    "--hypothesis-template --multi-label --shard-rows "
    "--runner --ca-cert --json --verbose -v",
    "distill": "student teacher --dataset --out --top-k --format --keep --config --split --column "
    "--completion-column --limit --encoding --delimiter --no-header --template-argument "
    "--shard-rows --runner --ca-cert --json --verbose -v",
    "versions": "out --retire --restore --keep --json --verbose -v",
    "compare": "a b --dataset --config --split --column --limit --encoding --delimiter "
    "--no-header --show --max-ids --max-labels "
    "--max-embeddings --max-logprobs --max-outputs --max-completions --ca-cert --json --verbose -v",
    "call": "target signature text --max-new-tokens --temperature --top-k --top-p "
    "--repetition-penalty --seed --stop --num-beams --truncation --option "
    "--text-pair --chat --system --template-argument --input "
    "--aggregation --overlap --max-tokens --prompt-name --truncate-dim --top-n --k --labels "
    "--hypothesis-template --multi-label --stream "
    "--timeout --ca-cert --json --verbose -v",
    "diff": "student teacher --text --dataset --config --split --column --limit --encoding "
    "--delimiter --no-header --show --match --teacher-match --whitespace --html --ca-cert --json "
    "--verbose -v",
    "inspect": "source words --match --embedding --html --ca-cert --json --verbose -v",
    "ui": "--host --port --student --teacher --dataset --encoder --json --verbose -v",
}
KEYWORDS = (
    "source out *match=None *teacher=None *teacher_match=None *tokenizer_only=False "
    "*cache='strip' *special_tokens='parse' *sequence_length=None *max_new_tokens=64 "
    "*max_text_bytes=2097152 *hub='auto' *model_version=None *max_rows=None "
    "*max_request_bytes=None *max_output_elements=None *new_token_limit=None *revision=None "
    "*graph='auto' *preprocessor=None *max_model_tokens=None *max_reply_values=None "
    "*require_compatible=False *labels=None *no_answer='auto' *dtype='float32' "
    "*speculation=True *signatures=None *backbone_only=False *ignore_remote_code=False "
    "*allow_breaking=False *corpus=None *column=None *encoding=None *delimiter=None "
    "*context_window=None *chat_template=None *ignore_generation_config=False "
    "*source_language=None *target_language=None"
)


def parameters(function):
    """Each name, with `*` before one that is only a keyword, and its default."""
    return " ".join(
        "*" * (p.kind is p.KEYWORD_ONLY) + p.name + f"={p.default!r}" * (p.default is not p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    )


def test_the_names():
    assert set(tfexport.__all__) == {
        *("Client", "InputError", "Report", "RowError", "ServerError", "TfexportError"),
        *("VerificationError", "__version__", "export", "exportable", "verify", "Manifest"),
        *("Alignment", "Answer", "Classification", "Embedding", "Entity", "FilledMasks"),
        *("Generation", "GroupScores", "Neighbours", "Offsets", "Piece", "Ranked", "Score"),
        *("Span", "Tags", "TokenEmbeddings", "TopLogprobs", "SparseVector", "ZeroShot"),
    }
    assert all(getattr(tfexport, name) for name in tfexport.__all__)
    names = [field.name for field in fields(tfexport.Report)]
    assert names == ["path", "manifest", "texts", "drift", "warnings", "distance"]


def test_the_functions():
    assert parameters(tfexport.export).startswith("source out *")
    assert sorted(parameters(tfexport.export).split()) == sorted(KEYWORDS.split())
    assert parameters(tfexport.verify) == (
        "out corpus=() server=None *column=None *encoding=None *delimiter=None *gpu=False"
    )
    assert parameters(tfexport.exportable) == (
        "tokenizer_or_preprocessor cache='strip' match=None special_tokens='parse'"
    )


def test_the_client():
    assert parameters(tfexport.Client) == (
        "target *timeout=120 *retries=4 *batch_size=32 *ca_cert=None *client_cert=None "
        "*client_key=None *errors='raise'"
    )
    wanted = {
        "": "close info signatures",
        "texts": "align classify embed inspect offsets preprocess score serving_default tokenize "
        "tokenize_plain tag fill_mask",
        "texts prompt_name=None truncate_dim=None": "encode",
        "texts prompt_name=None": "encode_sparse",
        "texts labels=() hypothesis_template='This example is {}.' multi_label=False": "zero_shot",
        "texts max_tokens=None overlap=0": "chunks",
        "texts aggregation='simple' overlap=128": "entities",
        "questions contexts overlap=128": "answer",
        "query documents top_n=None": "rerank",
        "token_ids": "detokenize detokenize_bytes neighbours pieces score_ids",
        "texts options": "generate",
        "signature rows inputs": "call",
        "prompt options": "stream",
        "token_ids k=5": "top_logprobs",
        "texts inputs": "predict",
        "token_ids options": "generate_ids",
        "conversations options": "chat",
        "conversations template_arguments": "chat_prompts",
        "student_ids teacher_ids": "align_ids",
        "texts teacher": "score_groups",
        "texts text_pairs": "classify_pair",
    }
    methods = {name: parameters(m) for name, m in vars(tfexport.Client).items() if name[0] != "_"}
    assert methods == {name: taken for taken, names in wanted.items() for name in names.split()}


def test_the_commands():
    found = {
        name: " ".join(option for parameter in command.params for option in parameter.opts)
        for name, command in typer.main.get_command(app).commands.items()
    }
    assert found == COMMANDS


def test_the_signatures_inputs():
    found = {
        name: " ".join(f"{key}:{spec.dtype}:{spec.rank}" for key, spec in record.inputs.items())
        for name, record in SIGNATURES.items()
    }
    text, ids = "text:string:1", "token_ids:int32:2 length:int32:1"
    options = (
        "max_new_tokens:int32:1 temperature:float32:1 top_k:int32:1 top_p:float32:1 "
        "repetition_penalty:float32:1 seed:int32:1 stop:string:1"
    )
    wanted = {
        text: "serving_default info tokenize tokenize_plain offsets preprocess align score embed "
        "inspect classify predict tag fill_mask",
        ids: "detokenize pieces score_ids neighbours",
        f"{ids} k:int32:1": "top_logprobs",
        f"{text} {options}": "generate",
        f"{ids} {options}": "generate_ids",
        f"{text} text_pair:string:1": "classify_pair answer",
        f"{text} text_pair:string:1 overlap:int32:1": "answer_document",
        f"{text} overlap:int32:1": "tag_document",
        f"{text} prompt_name:string:1": "encode encode_sparse",
        f"{text} {options[:-1]}2": "generate_until",
        f"{text} options:string:1": "complete",
        f"{ids} options:string:1": "complete_ids",
        f"{ids} {options[:-1]}2": "generate_ids_until",
        "student_ids:int32:2 student_length:int32:1 teacher_ids:int32:2 teacher_length:int32:1": (
            "align_ids"
        ),
    }
    assert found == {name: inputs for inputs, names in wanted.items() for name in names.split()}
