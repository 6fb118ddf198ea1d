"""Makes a tiny Llama that follows a script: each token's successor is written into its weights."""

import string
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file
from transformers import LlamaTokenizer

from tests.support.seeded import write_json


def space_tokenizer(*special):
    """Returns a tokenizer like Llama 2's, where a word's first piece holds the space before it."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), "▁", *":.?"]
    pieces += [*string.ascii_letters, *(f"▁{letter}" for letter in string.ascii_letters)]
    tokenizer = LlamaTokenizer(
        vocab={piece: id_ for id_, piece in enumerate(pieces)},
        merges=[("▁", letter) for letter in string.ascii_letters],
        add_bos_token=True,
    )
    tokenizer.add_special_tokens({"extra_special_tokens": list(special)})
    return tokenizer


def write_folder(folder, tokenizer, script):
    """Writes a model that follows each piece of `script` with the next, and ends after others."""
    size = len(tokenizer)
    # Each token has a feature to itself, and RoPE needs an even number of them.
    width = size + size % 2
    successors = np.full(size, tokenizer.eos_token_id)
    for id_, following in pairwise(tokenizer.convert_tokens_to_ids(script)):
        successors[id_] = following
    table = np.eye(size, width, dtype="float32")
    head = np.zeros_like(table)
    head[successors, np.arange(size)] = 1
    # The one layer adds nothing.
    shapes = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (2, width), "mlp.up_proj": (2, width), "mlp.down_proj": (width, 2)}
    shapes |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    weights = {f"model.layers.0.{name}": np.zeros(x, "float32") for name, x in shapes.items()}
    weights |= {"model.embed_tokens": table, "model.norm": np.ones(width, "float32")}
    weights |= {"lm_head": head}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": size}
    config |= {"hidden_size": width, "intermediate_size": 2, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 1, "max_position_embeddings": 256}
    write_json(folder / "config.json", config | {"bos_token_id": 1, "eos_token_id": 2})
    save_file({f"{name}.weight": x for name, x in weights.items()}, folder / "model.safetensors")
    tokenizer.save_pretrained(folder)
    return folder
