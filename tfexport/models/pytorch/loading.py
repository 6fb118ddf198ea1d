"""Loads a Transformers model in float32, and finds the backbone beneath its head."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
import transformers

from tfexport.models.pytorch.program import ModelFiles, Task


class Loaded(NamedTuple):
    """Holds a model in evaluation mode, and the keys in which its checkpoint differs from it."""

    # This is a `PeftModel` if there is an adapter.
    model: Any
    missing_keys: list[str]
    unexpected_keys: list[str]


def load_model(files: ModelFiles) -> Loaded:
    """Loads the model as its user would, though never with code from the folder."""
    model, report = getattr(transformers, files.class_name).from_pretrained(
        files.folder,
        dtype=torch.float32,
        use_safetensors=True,
        local_files_only=True,
        output_loading_info=True,
        **files.options,
    )
    missing = sorted(report["missing_keys"])
    if files.adapter:
        import peft

        if files.vocab_size not in (None, model.get_input_embeddings().num_embeddings):
            model.resize_token_embeddings(files.vocab_size, mean_resizing=False)
        model = peft.PeftModel.from_pretrained(model, files.adapter)
        replaced = model.active_peft_config.modules_to_save or ()
        missing = [key for key in missing if not set(replaced) & set(key.split("."))]
    return Loaded(model.eval(), missing, sorted(report["unexpected_keys"]))


def fresh_copy(model: torch.nn.Module) -> Any:
    """Returns a copy of the modules that shares their tensors.

    Some models change as they run. BigBird turns to full attention for good after one short text.
    """
    tensors = chain(model.parameters(), model.buffers())
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})


def takes(model: torch.nn.Module, argument: str) -> bool:
    """Tells whether the model's `forward` names this argument."""
    return argument in inspect.signature(model.forward).parameters


def row_inputs(
    model: torch.nn.Module, ids: torch.Tensor, mask: torch.Tensor, segments: torch.Tensor | None
) -> dict[str, torch.Tensor]:
    """Returns the arguments of `forward` for whole rows, each `[rows, tokens]`."""
    inputs = {"input_ids": ids, "attention_mask": mask}
    if segments is not None and takes(model, "token_type_ids"):
        inputs["token_type_ids"] = segments
    return inputs


def backbone_name(model: Any, task: Task, ids: torch.Tensor) -> str:
    """Returns the name of the module whose first output is what the head reads.

    That is the last of the model's inner models to return for `ids`, `[1, tokens]`. It is not
    always `base_model`, since some heads call a part of that.
    """
    if task == "embed":
        return ""
    model = fresh_copy(model)
    if task == "classify" and model.config.is_encoder_decoder:
        # Its head is traced with the rest, and `embed` gives the encoder's states.
        return next(name for name, x in model.named_modules() if x is model.get_encoder())
    returned = []
    for name, module in model.named_modules():
        if name and isinstance(module, transformers.PreTrainedModel):
            module.register_forward_hook(lambda *_, name=name: returned.append(name))
    with torch.no_grad():
        model(input_ids=ids, **({"decoder_input_ids": ids} if task == "seq2seq_lm" else {}))
    if not returned:
        raise ValueError("it has no backbone apart from its head")
    return returned[-1]


@contextmanager
def recording_hidden_states(
    backbone: torch.nn.Module, substitute: torch.Tensor | None = None
) -> Iterator[list[torch.Tensor]]:
    """Yields a list that gets the backbone's last hidden states, `[rows, tokens, width]`.

    With `substitute`, the head reads that in their place.
    """
    recorded: list[torch.Tensor] = []

    def record(module: torch.nn.Module, inputs: object, output: Any) -> Any:
        recorded.append(output if torch.is_tensor(output) else output[0])
        if substitute is None:
            return output
        if torch.is_tensor(output):
            return substitute
        if isinstance(output, tuple):
            return (substitute, *output[1:])
        output[next(iter(output))] = substitute
        return output

    with backbone.register_forward_hook(record):
        yield recorded


def logits_of(output: Any) -> torch.Tensor:
    """Returns a head's logits. A question's start and end are joined to `[rows, tokens, 2]`."""
    if "start_logits" in output:
        return torch.stack([output.start_logits, output.end_logits], -1)
    return output.logits
