"""All that a source gives an export. Everything that can be refused is refused here."""

from dataclasses import dataclass, replace

from tfexport.errors import InputError, UnsupportedError
from tfexport.generation.settings import GenerationSettings
from tfexport.loaders.preprocessors import Preprocessor
from tfexport.loaders.source import LoadedModel, Source
from tfexport.loaders.tokenizer import LoadedTokenizer
from tfexport.options import ExportOptions
from tfexport.progress import step
from tfexport.tokenizer.reader import describe
from tfexport.tokenizer.template import DEFAULT_LENGTH, InputTemplate


@dataclass(frozen=True)
class ModelBundle:
    source: Source
    tokenizer: LoadedTokenizer
    preprocessor: Preprocessor
    # For `preprocess`. Only a decoder's `model_template`, which embeds, can have another length.
    template: InputTemplate
    model_template: InputTemplate
    model: LoadedModel | None = None
    generation: GenerationSettings | None = None


def load_bundle(source: Source, options: ExportOptions) -> ModelBundle:
    step("Reading the tokenizer")
    if options.cache == "track":
        tokenizer = source.tracked_tokenizer()
    else:
        tokenizer = source.tokenizer(options.match, options.special_tokens == "parse")
        describe(tokenizer.pipeline)
    preprocessor, asked = source.preprocessor(tokenizer), options.sequence_length
    template = preprocessor.template(asked or preprocessor.default_length or DEFAULT_LENGTH)
    if template.length < (frame := len(template.single) - 1):
        raise InputError(f"--sequence-length must be at least {frame}, for the special tokens.")
    if not (options.with_model and source.has_model):
        return ModelBundle(source, tokenizer, preprocessor, template, template)

    step("Reading the model")
    model = source.model(tokenizer)
    weights, most = model.weights, model.weights.body.max_length or model.context_window
    if weights.encoder and most and (asked or 0) > most:
        raise InputError(f"--sequence-length must be at most {most}, the encoder's window.")
    usual = asked or model.usual_length or preprocessor.default_length
    window = min(filter(None, (usual, most)), default=DEFAULT_LENGTH)
    own = template if window == template.length else preprocessor.template(window)
    _check_room(own, pairs=bool(weights.classifier))
    generation = None
    if weights.lm_head:
        found = source.generation(tokenizer, model)
        # With no limit of the model's own, this is the length that it is usually run at.
        generation = replace(found, prompt=replace(found.prompt, length=most or template.length))
    template = own if weights.encoder else template
    return ModelBundle(source, tokenizer, preprocessor, template, own, model, generation)


def _check_room(template: InputTemplate, pairs: bool) -> None:
    if pairs and not template.pair:
        raise UnsupportedError(
            "This classifier's preprocessor cannot frame a pair of texts. Attach its own "
            "TextClassifierPreprocessor."
        )
    if (room := template.room(1 + pairs)) < 1:
        raise InputError(
            f"--sequence-length must be at least {template.length - room + 1}, for the special "
            "tokens and one more."
        )
