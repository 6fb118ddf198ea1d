"""The layouts of textual-inversion files, and the files that are refused."""

import pickle
import zipfile

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from tfexport.errors import InputError
from tfexport.tools.inspection.textual_inversion import read_textual_inversion

# Every float type holds these exactly.
NARROW, WIDE = np.arange(8.0).reshape(2, 4) / 4, np.arange(12.0).reshape(2, 6) / 4


@pytest.fixture
def file(tmp_path):
    return tmp_path / "my style.safetensors"


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
@pytest.mark.parametrize(
    ("tensors", "token", "wanted"),
    [
        ({"<cat-toy>": NARROW[0]}, "<cat-toy>", NARROW[:1]),
        ({"<cat-toy>": NARROW}, "<cat-toy>", NARROW),
        ({"emb_params": NARROW}, "my style", NARROW),
        ({"clip_l": NARROW, "clip_g": WIDE}, "my style", NARROW),
        ({"clip_l": NARROW, "clip_g": WIDE}, "my style", WIDE),
    ],
)
def test_layouts(file, tensors, token, wanted, dtype):
    save_file({name: tensor.astype(dtype) for name, tensor in tensors.items()}, file)
    found = read_textual_inversion(file)
    assert found.token == token
    assert found.vectors(wanted.shape[1], "it").tolist() == wanted.tolist()


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"emb_params": WIDE}, "have 6 dimensions, and the embeddings of it have 4"),
        ({"clip_l": NARROW, "clip_g": NARROW}, "both fit"),
        ({"lora_up.weight": NARROW, "lora_down.weight": WIDE}, "2 tensors.*LoRA"),
        ({}, "0 tensors"),
        ({"a": NARROW[None]}, r"shape \[1, 2, 4\]"),
        ({"a": NARROW[:0]}, r"shape \[0, 4\]"),
        ({"a": NARROW.astype(np.int8)}, "type I8"),
        ({"a": NARROW + np.nan}, "NaN"),
    ],
)
def test_tensors_that_do_not_fit(file, tensors, message):
    save_file(tensors, file)
    with pytest.raises(InputError, match=message):
        read_textual_inversion(file).vectors(4, "it")


def test_files_that_are_not_safetensors(file, tmp_path):
    pickled = pickle.dumps({"string_to_param": {"*": [0.5]}}, protocol=2)
    (tmp_path / "old.bin").write_bytes(pickled)
    with zipfile.ZipFile(tmp_path / "new.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
    save_file({"a": NARROW}, file)
    file.write_bytes(file.read_bytes()[:-1])
    for name, message in [
        ("old.bin", "is pickled"),
        ("new.pt", "is pickled"),
        (file.name, "not a whole safetensors file"),
        ("missing", "There is no file"),
    ]:
        with pytest.raises(InputError, match=message):
            read_textual_inversion(tmp_path / name)
