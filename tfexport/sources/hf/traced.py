"""Reads any model that Transformers has built in, by tracing it from PyTorch."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

from tfexport.errors import InputError, UnservableHeadError, UnsupportedError, VerificationError
from tfexport.format.export_options import ExportOptions
from tfexport.models.checkpoints.safetensors import open_weights, weight_files
from tfexport.models.families.base import labelled_classifier, require
from tfexport.models.network import heads_of
from tfexport.models.pytorch.checking import Ask, RowMaker
from tfexport.models.pytorch.network import TorchNetwork
from tfexport.models.pytorch.program import ModelFacts
from tfexport.models.pytorch.tracing import Traced, Tracer
from tfexport.models.tuned.weights import LazyWeight, Model, TokenHead
from tfexport.progress import step
from tfexport.sources.hf import heads as hf_heads
from tfexport.sources.hf.accounting import require_all_loaded
from tfexport.sources.hf.generation import generation_ids
from tfexport.sources.hf.reference import (
    TOKEN_CLASSES,
    ModelClass,
    model_files,
    transformers_reference,
)
from tfexport.sources.hf.repo import HFRepo
from tfexport.sources.hf.sentence_folder import modules_of, sentence_window
from tfexport.sources.hf.sentence_modules import (
    is_generative_reranker,
    is_sparse_encoder,
    read_generative_reranker,
)
from tfexport.sources.hf.staging import staged_model
from tfexport.sources.hf.windows import context_window, length_thresholds
from tfexport.sources.keras.model import LoadedModel
from tfexport.sources.preprocessors import pipeline_template, usual_length
from tfexport.sources.references.hard_texts import PASSAGE
from tfexport.subprocesses import Subprocess
from tfexport.tokenizer.input_template import DEFAULT_LENGTH

_TOKEN_KINDS: dict[str, Literal["tag", "answer", "fill_mask"]] = {
    TOKEN_CLASSES["tag"]: "tag",
    TOKEN_CLASSES["answer"]: "answer",
    TOKEN_CLASSES["fill_mask"]: "fill_mask",
}
_SAMPLE_LENGTH = 7
# A config that names no number of attention heads is taken to have this many.
_ASSUMED_HEADS = 16
_SLOW_STEPPINGS = {
    "tokens": "This model's code could be traced only for one token at a time, so a long prompt "
    "takes as long as to generate it.",
    "no_cache": "This model's cache could not be traced, so each new token runs its whole row "
    "again. Long rows are slow.",
}


def read_traced_model(repo: HFRepo, reason: str, options: ExportOptions) -> LoadedModel:
    """Traces the folder's model. `reason` says why it is not on the tuned graph."""
    require(repo.config, quantization_config=None)
    name = hf_heads.declared_class(repo)
    model_class = _model_class(repo, name, options.backbone_only)
    repo.base.location.fetch_weights()
    maker = _row_maker(repo)
    with staged_model(repo) as (_, folder), Subprocess("tfexport.models.pytorch.worker") as child:
        ask = partial(child.ask, "PyTorch")

        def opened(model_class: ModelClass) -> ModelFacts:
            step("Loading the model in PyTorch")
            files = model_files(repo, model_class, folder)
            try:
                return ask("open", files, model_class.task, maker.ids(_SAMPLE_LENGTH))
            except VerificationError as error:
                raise UnsupportedError(
                    f"This {name} does not run on text alone, since {error}",
                    "Use --tokenizer-only to export the tokenizer alone.",
                ) from error

        facts = opened(model_class)
        # ELECTRA's discriminator, and an embedder, are saved without a masked language model.
        if facts.missing_keys and name.endswith("ForPreTraining"):
            model_class = _backbone_class(repo, name)
            facts = opened(model_class)
        require_all_loaded(
            [key for key in facts.missing_keys if _is_read(key, model_class)],
            facts.unexpected_keys,
            options.backbone_only,
        )
        traced = _trace(ask, repo, name, model_class, facts, maker, options)

    heads = Model() if options.backbone_only else _heads(repo, name, model_class, traced)
    network = _network(repo, model_class, facts, traced, heads, reason, maker.pad_id)
    model = LoadedModel(name, network, transformers_reference(repo, model_class, heads))
    if options.backbone_only:
        model = replace(model, left_out=hf_heads.head_names(repo, name))
    warnings = [_SLOW_STEPPINGS.get(traced.model.capture.stepping)]
    if traced.limit.cause and not traced.limit.is_models_own:
        warnings.append(
            f"The window is lowered to {traced.limit.window:,} tokens, since {traced.limit.cause}."
        )
    return replace(model, user_warnings=tuple(filter(None, warnings)))


def _model_class(repo: HFRepo, name: str, backbone_only: bool) -> ModelClass:
    """Returns the class that the model's user would load it with."""
    from transformers.models.auto import modeling_auto as auto

    config, root = repo.config, repo.location.path
    model_type = config.model_type
    is_language_model = name.endswith((*hf_heads.LANGUAGE_MODELS, "MTModel"))
    is_language_model |= name == auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    if backbone_only and (hf_heads.head_names(repo, name) or not is_language_model):
        return _backbone_class(repo, name)
    vocab_size = _adapter_size(repo, "embed")
    if is_generative_reranker(root):
        return ModelClass("AutoModelForCausalLM", "token_logits")
    if is_sparse_encoder(root):
        return ModelClass(TOKEN_CLASSES["fill_mask"], "token_logits")
    if len(modules_of(root)) > 1:
        return _backbone_class(repo, name)
    labels = _adapter_size(repo, "classifier", "score")
    if name.endswith(hf_heads.CLASSIFIER):
        return ModelClass("AutoModelForSequenceClassification", "classify", labels, vocab_size)
    if name.endswith(hf_heads.TAGGER):
        return ModelClass(TOKEN_CLASSES["tag"], "token_logits", labels, vocab_size)
    if name == auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES.get(model_type):
        return ModelClass(TOKEN_CLASSES["answer"], "token_logits", None, vocab_size)
    is_masked = name == auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.get(model_type)
    is_masked |= name.endswith(hf_heads.MASKED_LMS)
    # XLM has one class for both kinds of language model, and BART one for masks and generation.
    if is_masked and not (config.is_encoder_decoder or getattr(config, "causal", False)):
        return ModelClass(TOKEN_CLASSES["fill_mask"], "token_logits", None, vocab_size)
    is_decoder = name == auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    if is_language_model and config.is_encoder_decoder and not is_decoder:
        return ModelClass("AutoModelForSeq2SeqLM", "seq2seq_lm", None, vocab_size)
    if is_language_model:
        return ModelClass("AutoModelForCausalLM", "causal_lm", None, vocab_size)
    if "For" in name:
        raise UnservableHeadError(name, "tfexport has no signature for it")
    return _backbone_class(repo, name)


def _backbone_class(repo: HFRepo, name: str) -> ModelClass:
    import transformers

    is_part = name.endswith(("EncoderModel", "TextModel")) and hasattr(transformers, name)
    return ModelClass(name if is_part else "AutoModel", "embed", None, _adapter_size(repo, "embed"))


def _adapter_size(repo: HFRepo, *modules: str) -> int | None:
    """Returns the rows of the last whole matrix that an adapter has saved for such a module."""
    if not repo.adapter:
        return None
    repo.location.fetch_weights()
    (file,) = weight_files(repo.folder, "adapter_model")
    sizes = [
        weight.shape[0]
        for key, weight in open_weights(file).items()
        if len(weight.shape) == 2 and "lora_" not in key and any(x in key for x in modules)
    ]
    return sizes[-1] if sizes else None


def _is_read(key: str, model_class: ModelClass) -> bool:
    """Tells whether a weight has any effect on what is served."""
    return model_class.task != "embed" or not {"pooler", "decoder"} & set(key.split("."))


def _row_maker(repo: HFRepo) -> RowMaker:
    tokenizer = repo.tokenizer
    config = repo.config.get_text_config()
    vocab_size = getattr(config, "vocab_size", None) or len(tokenizer)
    pad_ids = (getattr(config, "pad_token_id", None), tokenizer.pad_token_id, 0)
    pad_id = next(id_ for id_ in pad_ids if id_ is not None and 0 <= id_ < vocab_size)
    ids = set(tokenizer.encode(PASSAGE, add_special_tokens=False, verbose=False))
    ordinary = sorted(x for x in ids - {pad_id, *tokenizer.all_special_ids} if x < vocab_size)
    template = pipeline_template(repo.original_pipeline()[0])
    if len(ordinary) < 2 or max([0, *template.prefix, *template.suffix]) >= vocab_size:
        raise InputError(
            f"The model has {vocab_size:,} embeddings, and takes none of this tokenizer's texts.",
            "Save the tokenizer that the model was trained with beside it.",
        )
    has_pairs = template.pair and getattr(config, "type_vocab_size", 2) > 1
    return RowMaker(template.prefix, template.suffix, ordinary, pad_id, 1 if has_pairs else 0)


def _trace(
    ask: Ask,
    repo: HFRepo,
    name: str,
    model_class: ModelClass,
    facts: ModelFacts,
    maker: RowMaker,
    options: ExportOptions,
) -> Traced:
    """Traces the model for the longest rows that this export will give it."""
    config = _text_config(repo)
    limit = facts.max_length or context_window(config)
    usual = sentence_window(repo.folder) or usual_length(repo.tokenizer) or DEFAULT_LENGTH
    wanted = options.context_window or options.sequence_length or usual
    if model_class.task in ("causal_lm", "seq2seq_lm") and limit:
        wanted = options.context_window or limit
    start_id = None
    if model_class.task == "seq2seq_lm":
        ids = generation_ids(repo)
        start_id = next((x for x in (ids.decoder_start, ids.start) if x is not None), maker.pad_id)
    window = min(wanted, limit or wanted)
    thresholds = length_thresholds(config)
    return Tracer(ask, model_class.task, facts, maker, window, thresholds, start_id).trace(name)


def _text_config(repo: HFRepo) -> Any:
    """Returns the config of the part that reads text, or of the decoder if there are two."""
    config = repo.config
    return getattr(config, "decoder", None) or getattr(config, "text_config", None) or config


def _heads(repo: HFRepo, name: str, model_class: ModelClass, traced: Traced) -> Model:
    """Describes the model's heads. Only sentence-transformers' modules have weights here."""
    capture, root = traced.model.capture, repo.location.path
    if is_generative_reranker(root):
        with hf_heads.reading_head("CrossEncoder"):
            return Model(classifier=read_generative_reranker(root, repo.raw_config, repo.tokenizer))
    heads = Model()
    if model_class.task == "classify":
        assert capture.encoder
        classifier = labelled_classifier(repo.config, (), capture.encoder.last_size("logits"))
        with hf_heads.reading_head(name):
            classifier = hf_heads.with_activations(classifier._replace(pooling="own"), repo)
        heads = Model(classifier=classifier)
    elif kind := _TOKEN_KINDS.get(model_class.name):
        assert capture.head
        labels: tuple[str, ...] = ()
        if kind == "tag":
            labels = labelled_classifier(repo.config, (), capture.head.last_size("logits")).labels
        may_abstain = kind == "answer" and hf_heads.mentions_squad_2(repo)
        heads = Model(token_head=TokenHead(kind, (), labels, may_abstain))
    return hf_heads.with_modules(heads, repo, traced.model.width)


def _network(
    repo: HFRepo,
    model_class: ModelClass,
    facts: ModelFacts,
    traced: Traced,
    heads: Model,
    reason: str,
    pad_id: int,
) -> TorchNetwork:
    config = _text_config(repo)
    table = traced.model.weights[facts.embeddings]
    task = model_class.task
    is_decoder = task == "causal_lm" or (facts.is_causal and not repo.config.is_encoder_decoder)
    has_own_head = heads.classifier and heads.classifier.pooling == "own"
    attention_heads = getattr(config, "num_attention_heads", None)
    return TorchNetwork(
        table=LazyWeight(tuple(table.shape), (table.numpy,)),
        width=traced.model.width,
        parameters=facts.parameters,
        has_encoder=not is_decoder,
        generates=task in ("causal_lm", "seq2seq_lm"),
        text_only=any(name in repo.config for name in ("vision_config", "audio_config")),
        heads_by_kind=heads_of(heads),
        head_output_width=len(heads.classifier.labels) if heads.classifier and has_own_head else 0,
        max_length=traced.limit.window,
        length_thresholds=length_thresholds(config),
        model=traced.model,
        batching=traced.batching,
        facts=facts,
        reason=reason,
        pad_id=pad_id,
        attention_heads=attention_heads if isinstance(attention_heads, int) else _ASSUMED_HEADS,
    )
