"""Reads all that a source needs to embed and classify text."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tfexport.errors import InputError, UnsupportedError
from tfexport.models.embedding import Embedder, Model
from tfexport.models.encoder_weights import Classifier, EncoderConfig, SentenceHead
from tfexport.models.framing import Framing
from tfexport.options import Match
from tfexport.sources import transformers_encoders
from tfexport.sources.checkpoint import Checkpoint
from tfexport.sources.framing import keras_framing, start_token_framing, transformers_framing
from tfexport.sources.kerashub import decoders, encoders
from tfexport.sources.landmarks import Landmarks, read_landmarks
from tfexport.sources.publisher import Publisher
from tfexport.sources.sentence_modules import read_sentence_head, sentence_window
from tfexport.sources.source import Source
from tfexport.tokenizer.pipeline import Pipeline

_UNTRAINED_HEAD = (
    "This classifier's head looks untrained: its biases are still all zero, so classify gives "
    "random labels. Train it first. KerasHub's from_preset leaves the head of a Hugging Face "
    "classifier random; to serve the trained one, export it by name, as org/model."
)


@dataclass(frozen=True)
class Encoding:
    embedder: Embedder
    landmarks: Landmarks
    architecture: str
    # The KerasHub objects that it follows. Each is None where a folder's own files decide.
    backbone: Any
    task: Any
    preprocessor: Any
    cautions: list[str]

    @property
    def is_decoder(self) -> bool:
        return not isinstance(self.embedder.model[0], EncoderConfig)

    def encoder_facts(self) -> dict[str, Any]:
        """For the manifest, as is `classifier_facts`."""
        embedder, sentence = self.embedder, self.embedder.sentence
        return {
            "architecture": self.architecture,
            "parameters": sum(variable.shape.num_elements() for variable in embedder.variables),
            "width": embedder.table.shape[1],
            "window": embedder.framing.window,
            "prefix": embedder.framing.prefix,
            "suffix": embedder.framing.suffix,
            "sentence_pooling": list(sentence.poolings) if sentence else None,
        } | asdict(self.landmarks)

    def classifier_facts(self) -> dict[str, Any] | None:
        if not (head := self.embedder.classifier):
            return None
        return {
            "labels": list(head.labels),
            "activation": "sigmoid" if head.independent else "softmax",
            "looks_trained": _UNTRAINED_HEAD not in self.cautions,
        }


def read_encoding(source: Source, match: Match, length: int | None) -> Encoding:
    """`length` is the window that the user asked for, if any."""
    publisher, backbone, task = source.publisher, None, None
    cautions: list[str] = []
    model: Model
    if publisher and source.default_match == "original" and _family(publisher):
        checkpoint = Checkpoint(publisher.model_folder)
        model = transformers_encoders.read_encoder(checkpoint, publisher.config)
        architecture, *_ = publisher.config.get("architectures") or [publisher.config["model_type"]]
    else:
        task = source.task()
        backbone = task.backbone if task else source.backbone()
        reader = encoders.reader_for(type(backbone)) or decoders.reader_for(type(backbone))
        model, architecture = reader(backbone), type(task or backbone).__name__

    pipeline = source.pipeline(match)
    is_decoder = not isinstance(model[0], EncoderConfig)
    is_transformers = publisher and match == "original" and (is_decoder or pipeline.is_standard)
    preprocessor = None if is_transformers else source.preprocessor
    window = _window(model, publisher, preprocessor, length)
    framing = (
        keras_framing(preprocessor, window)
        if preprocessor
        else _framing(publisher, pipeline, window)
    )

    sentence, classifier = _heads(source, task, model[1].tokens.shape[1], cautions)
    _check_room(framing, pairs=bool(classifier))
    if classifier and _looks_untrained(classifier, is_published=not task):
        cautions.append(_UNTRAINED_HEAD)
    landmarks = read_landmarks(source, match, pipeline, is_decoder)
    embedder = Embedder(model, framing, sentence, classifier)
    return Encoding(embedder, landmarks, architecture, backbone, task, preprocessor, cautions)


def _family(publisher: Publisher) -> transformers_encoders.Family | None:
    return transformers_encoders.FAMILIES.get(publisher.config.get("model_type", ""))


def _framing(publisher: Publisher | None, pipeline: Pipeline, window: int) -> Framing:
    """As Transformers frames. With no `tokenizer.json`, a setting says whether text has a start."""
    if publisher and (publisher.adds_start_token or not pipeline.is_standard):
        start = publisher.config.get("bos_token_id")
        return start_token_framing(None if publisher.adds_start_token is False else start, window)
    return transformers_framing(pipeline, window, bool(publisher and publisher.cuts_start))


def _window(model: Model, publisher: Publisher | None, preprocessor: Any, asked: int | None) -> int:
    config, weights = model
    most = None if weights.positions is None else weights.positions.shape[0]
    if isinstance(config, EncoderConfig) and most:
        most -= 0 if config.uncounted_id is None else config.uncounted_id + 1
        if asked and asked > most:
            raise InputError(f"--sequence-length must be at most {most}, the encoder's window.")
    usual = preprocessor.sequence_length if preprocessor else None
    if publisher:
        most = most or publisher.context_window
        usual = sentence_window(publisher.model_folder) or usual or publisher.sequence_length
    return min(filter(None, (asked or usual, most)), default=1024)


def _heads(
    source: Source, task: Any, width: int, cautions: list[str]
) -> tuple[SentenceHead | None, Classifier | None]:
    if task:
        sentence = encoders.read_sentence_head(task)
        return sentence, None if sentence else encoders.read_classifier(task)
    if not (publisher := source.publisher):
        if source.lacks_head:
            cautions.append(
                "This preset describes a classifier but has no task.weights.h5, so its head would "
                "be random. classify is left out. Save the trained task with `save_to_preset`."
            )
        return None, None
    sentence = None
    try:
        sentence = read_sentence_head(publisher.model_folder, width)
    except UnsupportedError as reason:
        cautions.append(f"sentence_embedding is left out, since {reason}.")
    return sentence, _published_classifier(publisher, width, cautions)


def _published_classifier(
    publisher: Publisher, width: int, cautions: list[str]
) -> Classifier | None:
    config, family = publisher.config, _family(publisher)
    name = (config.get("architectures") or [""])[0]
    if family and family.head and name.endswith("ForSequenceClassification"):
        if config.get("problem_type") != "regression":
            checkpoint = Checkpoint(publisher.model_folder)
            return transformers_encoders.read_classifier(checkpoint, config, width)
        cautions.append("classify is left out, since this is a regression with no probabilities.")
    elif name.endswith(("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")):
        cautions.append(f"The head of this {name} is left out. Only its encoder is served.")
    return None


def _check_room(framing: Framing, pairs: bool) -> None:
    if pairs and not framing.pair:
        raise UnsupportedError(
            "This classifier's preprocessor cannot frame a pair of texts. Attach its own "
            "TextClassifierPreprocessor."
        )
    if (room := framing.room(1 + pairs)) < 1:
        raise InputError(
            f"--sequence-length must be at least {framing.window - room + 1}, for the special "
            "tokens and one more."
        )


def _looks_untrained(head: Classifier, is_published: bool) -> bool:
    """Keras and Transformers start a bias at zero, and the first step of training moves it."""
    # But for a ranking loss, with which published rerankers are trained.
    may_rank = is_published and len(head.labels) == 1
    return not (may_rank or np.any(head.layers[-1].linear.bias))
