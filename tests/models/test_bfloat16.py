"""`--dtype bfloat16`, beside what Transformers gave in float32."""

import numpy as np
import pytest
import tensorflow as tf

import tfexport
from tests.support import checkpoints
from tests.support.checkpoints import PROMPTS, TEXTS
from tests.support.in_process import InProcess
from tfexport.exporting.verification import bfloat16_distance

pytestmark = pytest.mark.slow
RECORDED = checkpoints.recorded()


def assert_near(embeddings, made):
    pairs = [
        (got[:8], want) for got, want in zip(embeddings, made["embeddings"], strict=True) if want
    ]
    got, wanted = map(np.array, zip(*pairs, strict=True))
    # A float32 graph would be within 1e-4.
    assert 1e-4 < np.abs(got - wanted).max() < 0.05 * np.abs(wanted).max()


def test_an_export_is_half_the_size_and_states_its_distance(tmp_path, monkeypatch):
    folder, made = checkpoints.write_folder(tmp_path / "source", "gemma3"), RECORDED["gemma3"]
    options = {"dtype": "bfloat16", "signatures": ["generate_ids", "score_ids"]}
    report = tfexport.export(folder, tmp_path / "out", max_text_bytes=2000, **options)
    assert 0 < report.distance["kl"] < 0.01 and report.manifest.graph.dtype == "bfloat16"
    reader = tf.train.load_checkpoint(f"{report.path}/variables/variables")
    shapes, types = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    halved = sum(np.prod(shapes[name]) for name in shapes if types[name].name == "bfloat16")
    assert halved > 0.95 * report.manifest.model.parameters
    with tfexport.Client(report.path, errors="return") as client:
        assert_near([getattr(row, "embedding", []) for row in client.embed(TEXTS)], made)
        for row, case in zip(client.score_ids(PROMPTS), made["continuations"], strict=True):
            np.testing.assert_allclose(row.logprobs[1:][-8:], case["last_logprobs"], atol=0.3)
        monkeypatch.setattr(bfloat16_distance, "MAX_KL", report.distance["kl"] / 2)
        with pytest.raises(tfexport.VerificationError, match="Use --dtype float32"):
            tfexport.verify(report.path, server=client)


@pytest.mark.rotating(3)
@pytest.mark.parametrize("name", ["modernbert", "bart", "llama"])
def test_other_kinds_of_model(name, tmp_path):
    ours = InProcess(checkpoints.write_folder(tmp_path, name), dtype="bfloat16")
    assert_near(ours.ask("embed", TEXTS)["embedding"], RECORDED[name])
    ours.verify()


def test_an_export_with_no_tuned_model_refuses_it(pair_files, tmp_path):
    with pytest.raises(tfexport.InputError, match="bfloat16"):
        tfexport.export(pair_files[0], tmp_path, dtype="bfloat16")
