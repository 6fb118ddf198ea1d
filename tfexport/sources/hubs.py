"""Fetches model files from Hugging Face and Kaggle, and finds those already on disk."""

import glob
from contextlib import suppress
from errno import EACCES, EDQUOT, ENOSPC, EROFS
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path

from tfexport.errors import InputError, brief
from tfexport.progress import step
from tfexport.sources.hf.sentence_folder import modules_of

# The files of a KerasHub preset that name classes for Keras to build.
PRESET_CONFIGS = (
    *("config.json", "task.json", "preprocessor.json", "tokenizer.json"),
    *("image_converter.json", "audio_converter.json", "video_converter.json"),
)
# The files from which Transformers makes a config and a tokenizer.
TRANSFORMERS_FILES = (
    *("config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "tokenizer.model*", "tekken.json"),
    *("entity_vocab.json", "normalizer.json", "chat_template.jinja"),
    *("source.spm", "target.spm", "target_vocab.json"),
    "additional_chat_templates/*.jinja",
)
# These are fetched first, so that a model can be refused before its weights are downloaded.
_SMALL_FILES = [
    *(*PRESET_CONFIGS, "metadata.json", "assets/*tokenizer/*"),
    *(*TRANSFORMERS_FILES, "generation_config.json", "adapter_config.json", "README.md"),
    # The files of sentence-transformers, and of a Diffusers pipeline.
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
    *("tokenizer/*", "text_encoder/config.json"),
]
_WEIGHT_FILES = [
    *("*.weights.h5", "model.weights.json", "model*.safetensors*", "adapter_model.safetensors"),
    "text_encoder/model*.safetensors*",
]
_PICKLED_WEIGHT_FILES = [
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*.bin"),
    "adapter_model.bin",
]


class UnavailableError(InputError):
    """A hub does not give us this model; another hub may."""


def hugging_face(repo: str, with_weights: bool, revision: str | None = None) -> Path:
    """Downloads a repository's snapshot and returns its folder, or offline the cached one."""
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    what = f"the weights of {repo}" if with_weights else repo
    step(f"Fetching {what} from Hugging Face", draws_its_own_bar=True)
    patterns = _SMALL_FILES + (_WEIGHT_FILES if with_weights else [])
    try:
        # Transformers reads the commit that its config came from. A mirror's API can name another.
        commit = revision
        with suppress(errors.EntryNotFoundError):
            commit = Path(hf_hub_download(repo, "config.json", revision=revision)).parent.name
        folder = Path(snapshot_download(repo, revision=commit, allow_patterns=patterns))
        _require_listing(repo, folder)
        # sentence-transformers gives each module a folder, under any name.
        paths = [module.path for module in modules_of(folder) if module.path.parts]
        prefixes = {folder / path: f"{glob.escape(str(path))}/" for path in paths}
        if prefixes:
            inner = [prefix + name for prefix in prefixes.values() for name in patterns]
            snapshot_download(repo, revision=folder.name, allow_patterns=inner)
        if with_weights and find_spec("torch"):
            # Many repositories have their weights in both formats.
            pickles = [
                prefix + name
                for home, prefix in ({folder: ""} | prefixes).items()
                for name in _PICKLED_WEIGHT_FILES
                if not any(home.glob("*model*.safetensors")) and not any(home.glob("*.h5"))
            ]
            if pickles:
                snapshot_download(repo, revision=folder.name, allow_patterns=pickles)
        return folder
    except InputError:
        raise
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"{repo} has no revision {revision!r}. Give one of its branches, tags or commits."
        ) from error
    except errors.HFValidationError as error:
        raise InputError(f"{repo!r} is not a Hugging Face name. Use org/model.") from error
    except errors.GatedRepoError as error:
        raise UnavailableError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run "
            "`hf auth login`."
        ) from error
    except Exception as error:
        # The type of a network failure depends on which HTTP library this version uses.
        raise UnavailableError(_explained(error, repo, revision)) from error


def _require_listing(repo: str, folder: Path) -> None:
    """Refuses a snapshot that may lack files.

    Offline, huggingface_hub can tell what is missing only from a listing that it has kept.
    Transformers keeps none, and leaves out `modules.json`, which makes a model another one.
    """
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        get_cached_repo_tree(repo, revision=folder.name)
    except errors.CachedRepoTreeNotFoundError as error:
        raise UnavailableError(
            f"Hugging Face cannot be reached, and the cached copy of {repo} may be incomplete: "
            "another library filled it, and may have left out files such as modules.json. Export "
            f"once with the network, or give the folder {folder} if you know that it is whole."
        ) from error


def _explained(error: Exception, repo: str, revision: str | None) -> str:
    """Returns the message for a failed download, with the fix that suits its cause."""
    from huggingface_hub import errors

    # A refusal with none of the Hub's own headers, as a mirror's, comes as a miss in the cache.
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    if isinstance(cause, errors.HfHubHTTPError):
        status = cause.response.status_code
        if status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return f"Hugging Face could not serve {repo} (HTTP {status}). Try again later."
        return (
            f"Hugging Face refused {repo} (HTTP {status}). Check the name"
            f"{' and the revision' if revision else ''}. If the model is private, run "
            "`hf auth login`. If you use a mirror, check that it has the model."
        )
    is_disk = getattr(cause, "errno", None) in (ENOSPC, EDQUOT, EACCES, EROFS)
    fix = "Check that its cache can be written and has room" if is_disk else "Check the network"
    return (
        f"Could not download {repo} from Hugging Face: {brief(error).rstrip('.')}. "
        f"{fix}, or give a local folder."
    )


def cached_hugging_face(repo: str, needed: list[str]) -> Path | None:
    """Returns the cached snapshot's folder, if it has `config.json` and the `needed` files."""
    from huggingface_hub import try_to_load_from_cache

    paths = [try_to_load_from_cache(repo, name) for name in ("config.json", *needed)]
    return Path(str(paths[0])).parent if all(isinstance(p, str) for p in paths) else None


def kaggle(handle: str, with_weights: bool) -> Path:
    """Downloads a Kaggle model and returns its folder.

    Without weights only the configs come, and KerasHub fetches each other file as it needs it.
    """
    import kagglehub

    # A handle may end in a version, as its fifth part.
    if len(handle.split("/")) not in (4, 5):
        raise InputError(
            f"kaggle://{handle} is not a Kaggle model. Use kaggle://ORG/MODEL/keras/VARIANT."
        )
    step(f"Fetching {handle} from Kaggle", draws_its_own_bar=True)
    try:
        if with_weights:
            return Path(kagglehub.model_download(handle))
        # The configs are fetched now, so that they can be screened before KerasHub reads them.
        required, *optional = PRESET_CONFIGS
        folder = Path(kagglehub.model_download(handle, required)).parent
        for name in optional:
            try:
                kagglehub.model_download(handle, name)
            except (OSError, ValueError) as error:
                if not _is_absent(error):
                    raise
        return folder
    except Exception as error:
        raise UnavailableError(
            f"Could not download {handle} from Kaggle: {brief(error)} Check the network. For a "
            "gated model, accept its terms on kaggle.com and set KAGGLE_USERNAME and KAGGLE_KEY."
        ) from error


def _is_absent(error: Exception) -> bool:
    """Tells whether the model has no such file, by the answers that KerasHub too takes so."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    is_refused = status in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
    return is_refused or "is not present in the model files" in str(error)


def cached_kaggle(handle: str, needed: list[str]) -> Path | None:
    """Returns the cached model's folder, if it has `config.json` and the `needed` files."""
    from kagglehub.cache import Cache
    from kagglehub.handle import parse_model_handle

    cache = Cache()
    model = parse_model_handle(handle)
    if whole := cache.load_from_cache(model):
        return Path(whole)
    paths = [cache.load_from_cache(model, name) for name in ("config.json", *needed)]
    return Path(str(paths[0])).parent if all(paths) else None
