"""Tests that weights are stored in 16 bits where they fit, and that no answer changes by it."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import load_file, save_file

import tfexport
from tests.support import checkpoints
from tfexport.client.runtime.session import ModelSession
from tfexport.exporting import narrow_weights
from tfexport.format.payloads import request
from tfexport.serve.deploy import memory


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1.0, -0.0, 2.0**100], tf.bfloat16),
        # The last is a subnormal float16.
        ([1 + 2.0**-10, 65504.0, 2.0**-24], tf.float16),
        ([1 + 2.0**-10, 2.0**100], None),
        ([1.0, 0.1], None),
    ],
)
def test_a_weight_is_narrowed_only_if_every_value_survives(values, dtype, monkeypatch):
    monkeypatch.setattr(narrow_weights, "_CHUNK_VALUES", 1)
    assert narrow_weights._narrow_dtype(tf.Variable([values])) == dtype


@pytest.mark.slow
def test_a_mixed_checkpoint_keeps_its_types_and_its_answers(tmp_path, monkeypatch):
    folder = checkpoints.write_folder(tmp_path / "source", "gpt2")
    tensors = load_file(file := folder / "model.safetensors")
    types = {"mlp": ml_dtypes.bfloat16, "attn": np.float16}
    for name, values in tensors.items():
        tensors[name] = values.astype(next((types[x] for x in types if x in name), np.float32))
    save_file(tensors, file)
    narrow = tfexport.export(folder, tmp_path / "narrow", signatures=["score_ids"])
    monkeypatch.setattr(narrow_weights, "_NARROW_DTYPES", ())
    wide = tfexport.export(folder, tmp_path / "wide", signatures=["score_ids"])

    reader = tf.train.load_checkpoint(f"{narrow.path}/variables/variables")
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    for dtype in ("bfloat16", "float16", "float32"):
        stored = sum(np.prod(shape) for name, shape in shapes.items() if dtypes[name] == dtype)
        assert stored == sum(x.size for x in tensors.values() if x.dtype.name == dtype)

    # A pod needs room for the weights as they are once they have loaded.
    monkeypatch.setattr(memory, "_mebibytes", lambda size: size)
    sizes = [memory.pod_memory([report.path]).request for report in (narrow, wide)]
    assert sizes[0] == pytest.approx(sizes[1], abs=narrow.manifest.widened_bytes // 2)

    loaded = tf.saved_model.load(narrow.path)
    tf.saved_model.save(loaded, tmp_path / "again", loaded.signatures)
    given = request("score_ids", [[1, 2, 3, 4, 5]])
    wanted = ModelSession(wide.path).call("score_ids", given)["logprobs"]
    assert (
        ModelSession(narrow.path).call("score_ids", given)["logprobs"].tolist() == wanted.tolist()
    )
    for model in (loaded, tf.saved_model.load(tmp_path / "again")):
        reply = model.signatures["score_ids"](**{k: tf.constant(x) for k, x in given.items()})
        np.testing.assert_allclose(reply["logprobs"], wanted, atol=1e-5)
