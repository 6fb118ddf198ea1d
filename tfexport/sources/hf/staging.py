"""Copies a model's folder for PyTorch's libraries to load, with no code and no pickle."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tfexport.models.checkpoints.safetensors import NoSafetensorsError, open_weights, weight_files
from tfexport.sources.hf.repo import HFRepo, copy_clean
from tfexport.sources.hf.sentence_folder import MODEL_CONFIG, MODULES_FILE, modules_of
from tfexport.sources.hubs import TRANSFORMERS_FILES


@contextmanager
def staged_model(repo: HFRepo) -> Iterator[tuple[Path, Path]]:
    """Yields the folder for sentence-transformers, and the one in it for Transformers.

    The weights are links. An adapter is left out, so that it can be loaded on its own.
    """
    with tempfile.TemporaryDirectory() as home:
        root = Path(home)
        source = repo.location.path
        folder = root / repo.folder.relative_to(source)
        folder.mkdir(parents=True, exist_ok=True)
        config_home = repo.folder if repo.folder_config else repo.base.folder
        copy_clean(config_home, folder, (*TRANSFORMERS_FILES, "sentence_*_config.json"))
        for home_of_settings in (repo.base.folder, repo.folder):
            copy_clean(home_of_settings, folder, ("generation_config.json",))
        shards: dict[str, str] = {}
        for number, file in enumerate(weight_files(repo.base.folder)):
            name = f"{number}.safetensors"
            (folder / name).symlink_to(file.absolute())
            shards |= dict.fromkeys(open_weights(file), name)
        index = {"metadata": {}, "weight_map": shards}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        _stage_modules(source, root)
        yield root, folder


def _stage_modules(source: Path, root: Path) -> None:
    """Copies sentence-transformers' modules. The first is the Transformer, already in place."""
    copy_clean(source, root, (MODEL_CONFIG,))
    listed = []
    for index, module in enumerate(modules_of(source)):
        path = f"module_{index}" if index else "/".join(module.path.parts)
        if index and module.path.parts:
            copy_clean(source / module.path, root / path, ("config.json",))
            with suppress(NoSafetensorsError):
                weights, *_ = weight_files(source / module.path)
                (root / path / "model.safetensors").symlink_to(weights.absolute())
        # `--ignore-remote-code` has said that the stock class of that name is meant.
        kind = module.type if module.is_stock else f"sentence_transformers.models.{module.kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": kind})
    if listed:
        (root / MODULES_FILE).write_text(json.dumps(listed))
