"""Builds `tokenize_plain` and the manifest's `chat`, from which a client makes a chat prompt."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfexport.errors import InputError
from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.base import SignatureBuilder
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors
from tfexport.format.chat_template import ChatTemplate, turn_markers
from tfexport.format.manifest_sections import ChatInfo
from tfexport.sources.chat import LoadedChat
from tfexport.sources.references.parity import check_ids, require, served_encoder
from tfexport.sources.references.pipelines import pipeline_reference
from tfexport.sources.tokenizer import LoadedTokenizer

# The chat prompt is checked on this conversation.
_CONVERSATION = [
    {"role": "user", "content": " Hello, wörld!\n"},
    {"role": "assistant", "content": "Hi. "},
    {"role": "user", "content": "\n\n1 + 1?"},
]


class TokenizePlainBuilder(SignatureBuilder):
    """Builds `tokenize_plain`, for a source that has a chat template."""

    signatures = ("tokenize_plain",)

    def __init__(self, plan: ExportPlan) -> None:
        super().__init__(plan)
        source = self.bundle.source
        if source.chat_template is not None and not plan.is_rebuilt:
            raise InputError(
                "--chat-template needs a tokenizer that tfexport compiles, and this export keeps "
                "Keras's own graph. Leave it out."
            )
        tokenizer = self.bundle.tokenizer
        self._source_chat = source.chat(tokenizer) if plan.is_rebuilt else None
        self._chat = _manifest_entry(self._source_chat, tokenizer) if self._source_chat else None
        plan.turn_markers = self._chat.special_tokens if self._chat else {}

    def supported_signatures(self) -> Sequence[str]:
        return self.signatures if self._chat else ()

    def tokenize_plain(self, text: tf.Tensor) -> Outputs:
        """Tokenizes `text` `[rows]` as part of a chat message, with special tokens as plain text.

        Returns `token_ids` `[rows, tokens]` and `length` `[rows]`.
        """
        errors = RowErrors(text, self.limits)
        return errors.ids_reply(
            *self.plan.tokenizer.ids(errors.checked_text(text), within_turn=True)
        )

    def manifest_fields(self) -> dict[str, Any]:
        return {"chat": self._chat}

    def check_at_export(self, run: CheckRun) -> None:
        """Compares a chat prompt with Transformers'.

        The reference is not stored for later, since a template may write today's date.
        """
        if self.bundle.tokenizer.match != "original" or not (self._source_chat and self._chat):
            return
        if (reference := self._source_chat.tokenizer.transformers) is None:
            return
        encoders = [served_encoder(run.served, name) for name in ("tokenize", "tokenize_plain")]
        options = {"return_dict": False, "tokenizer_kwargs": {"split_special_tokens": False}}
        for messages, add_prompt in (_CONVERSATION, True), (_CONVERSATION[:2], False):
            try:
                wanted = reference.apply_chat_template(
                    messages,
                    chat_template=self._chat.template,
                    add_generation_prompt=add_prompt,
                    **options,
                )
            except Exception:
                # A template may want other messages, and can fail in any way that Python can.
                continue
            got = ChatTemplate(self._chat).prompt(
                messages, *encoders, add_generation_prompt=add_prompt
            )
            require("The chat prompt", messages, got, wanted)

    @staticmethod
    def check_tokenize_plain(run: CheckRun) -> None:
        assert run.pipeline and run.manifest.chat
        markers = run.manifest.chat.turn_markers
        reference = pipeline_reference(
            run.pipeline.without_special_tokens(*markers).after_special_token()
        )
        encode = served_encoder(run.served, "tokenize_plain")
        check_ids(encode, run.texts, reference(run.texts), reference, "tokenize_plain")


def _manifest_entry(chat: LoadedChat, served: LoadedTokenizer) -> ChatInfo | None:
    """Returns the manifest's `chat`, or None if the source has no default template."""
    templates = chat.templates
    original = chat.tokenizer
    if "default" not in templates:
        return None
    added = {token["content"]: token for token in original.full_pipeline.config["added_tokens"]}
    variables = original.special_tokens_map
    not_special = [token for token in added if not added[token]["special"]]
    markers = turn_markers(templates.values(), variables, not_special)
    marker_ids = {token: added[token]["id"] for token in markers}
    # KerasHub makes every added token special, so `tokenize_plain` would spell those out too.
    special = original.control_tokens | served.control_tokens | marker_ids
    added_special = [token for token in added if token in special]
    return ChatInfo(
        template=templates["default"],
        tool_template=templates.get("tool_use"),
        variables=variables,
        special_tokens=special,
        turn_markers=markers,
        lstrip=[token for token in added_special if added[token]["lstrip"]],
        rstrip=[token for token in added_special if added[token]["rstrip"]],
        opens_with_space=served.full_pipeline.after_special_token() != served.full_pipeline,
    )
