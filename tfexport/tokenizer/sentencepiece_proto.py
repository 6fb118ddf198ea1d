"""Declares the part of SentencePiece's model format that tfexport uses.

The `sentencepiece` package ships these messages, but built for a newer protobuf than older
TensorFlows allow. Fields that are not listed here survive parsing and serializing.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# These are the values of `trainer_spec.model_type`.
UNIGRAM_MODEL, BPE_MODEL, CHAR_MODEL = 1, 2, 4
# These are the values of a piece's `type`.
NORMAL_PIECE, UNKNOWN_PIECE, CONTROL_PIECE, USER_PIECE, UNUSED_PIECE, BYTE_PIECE = range(1, 7)

_Field = descriptor_pb2.FieldDescriptorProto
# For each message, its fields: name, number, type and default.
_MESSAGES: dict[str, list[tuple[str, int, str, str | None]]] = {
    "Piece": [("piece", 1, "string", ""), ("score", 2, "float", "0"), ("type", 3, "int32", "1")],
    "Trainer": [("model_type", 3, "int32", "1"), ("byte_fallback", 35, "bool", "false")],
    "Normalizer": [
        ("name", 1, "string", ""),
        ("precompiled_charsmap", 2, "bytes", ""),
        ("add_dummy_prefix", 3, "bool", "true"),
        ("remove_extra_whitespaces", 4, "bool", "true"),
        ("escape_whitespaces", 5, "bool", "true"),
    ],
    "Model": [
        ("pieces", 1, "Piece", None),
        ("trainer_spec", 2, "Trainer", None),
        ("normalizer_spec", 3, "Normalizer", None),
        ("self_test_data", 4, "bytes", ""),
    ],
}


def _model_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="sentencepiece.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, number, kind, default in fields:
            label = _Field.LABEL_REPEATED if name == "pieces" else _Field.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                field.type = _Field.TYPE_MESSAGE
                field.type_name = kind
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
                field.default_value = default
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


ModelProto = _model_class()
