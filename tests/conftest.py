"""Exports are slow to make, so each is made once and shared."""

import os

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import gc
import pickle
import shutil
import subprocess
import sys
import tarfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from filelock import FileLock
from huggingface_hub import hf_hub_download
from hypothesis import HealthCheck, settings
from tensorflow.python.util import tf_stack

import tfexport
from tests.support import commands, pairs, rotation, task_cases, tiny
from tests.support.commands import SMOL

# Vocabularies are millions of small objects, which the collector would walk again and again.
gc.set_threshold(200_000, 50, 100)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Workers take files in this order, so that both finish together. The first file makes the tiny
# export, and the next few have no need to wait for it.
FIRST_FILES = (
    *("test_signatures", "test_recorded_families", "test_components", "test_exportable"),
    *("test_files", "test_queue", "test_keras_classes", "test_real_weights", "test_manual"),
    *("test_real_tasks", "test_load", "test_bfloat16", "test_distill", "test_cluster"),
    *("test_real_families", "test_keras_tasks", "test_own_models", "test_transformers_parity"),
    *("test_hf_tokenizers", "test_families", "test_old_keras", "test_exporting_families"),
    *("test_verification", "test_gpt2_parity", "test_exporting", "test_rules"),
    *("test_encoder_signatures", "test_architectures", "test_compatibility", "test_checkpoints"),
    *("test_client", "test_task_heads", "test_seq2seq", "test_ids", "test_browser", "test_apply"),
)
# Whatever needs real weights, a server or another environment is `slow`, with no need to say so.
SLOW_FIXTURES = {"gpt2_export", "distilgpt2_out", "smol_out", "retrieval_outs", "other_python"}
SLOW_FIXTURES |= {"embedded", "server"}
# Without --all, only these run: the tokenizer, datasets, and one tiny model from export to client.
QUICK = (
    *("ops", "tokenizer", "data/readers", "tools/diff", "client/test_client.py"),
    *("models/test_generation.py", "models/test_recorded_families.py", "models/test_scheduler.py"),
    *("exporting/keras_archive", "exporting/signatures/test_signatures.py"),
    *("exporting/test_export_options.py", "test_manual.py", "test_public_surface.py"),
)
# A test with one of these marks is collected only where it can run.
PRESENT = {
    "tf_serving": shutil.which("tensorflow_model_server"),
    "deploy_tools": shutil.which("kubectl") and shutil.which("docker-compose"),
    "node": (commands.ROOT / "serving/clients/node/node_modules").is_dir(),
    "torch": find_spec("torch"),
    "frameworks": all(map(find_spec, ("torch", "langchain_openai", "llama_index", "lm_eval"))),
    "old_keras": sys.version_info < (3, 13),
    "large": os.environ.get("TFEXPORT_TEST_LARGE"),
    "kaggle": os.environ.get("TFEXPORT_TEST_KAGGLE"),
}
# These files import PyTorch.
collect_ignore = [] if PRESENT["torch"] else ["models/pytorch"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    absent = {mark for mark, is_present in PRESENT.items() if not is_present}
    items[:] = [x for x in items if absent.isdisjoint(mark.name for mark in x.iter_markers())]
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
    if not PRESENT["large"]:
        items[:] = rotation.this_commits_turn(items)
    for item in items:
        if not any(item.path.is_relative_to(commands.ROOT / "tests" / path) for path in QUICK):
            item.add_marker("slow")
    place = {name: index for index, name in enumerate(FIRST_FILES)}
    items.sort(key=lambda item: place.get(item.path.stem, len(place)))


def failed_if_skipped(report):
    """A skipped test proves nothing, and leaves the run green."""
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"No test may be skipped: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return failed_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return failed_if_skipped((yield))


@pytest.fixture(scope="session", autouse=True)
def one_stack_for_all_ops():
    """TensorFlow notes where each op was made. Under pytest's deep stack, that slows tracing."""
    stack = tf_stack.extract_stack()
    with patch.object(tf_stack, "extract_stack", lambda stacklevel=1: stack):
        yield


@pytest.fixture(scope="module", autouse=True)
def collected_garbage():
    """What outlives a file's tests is frozen, or each export's collection would walk it again."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def gpt2_folder():
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"]
    paths = [Path(hf_hub_download("openai-community/gpt2", name)) for name in files]
    return paths[0].parent


@pytest.fixture(scope="session")
def once(tmp_path_factory, worker_id):
    """`make(folder)`, run by the first worker to ask and shared with the other."""
    base = tmp_path_factory.getbasetemp()
    base = base if worker_id == "master" else base.parent

    def shared(name, make):
        (folder := base / name).mkdir(exist_ok=True)
        with FileLock(base / f"{name}.lock"):
            if not (file := base / f"{name}.pickle").exists():
                file.write_bytes(pickle.dumps(make(folder)))
            return pickle.loads(file.read_bytes())

    return shared


@pytest.fixture(scope="session")
def gpt2_export(once):
    """The main job, on the real weights. `--hub hf` keeps a failed download away from Kaggle."""

    def make(home):
        result = commands.succeed("gpt2_base_en", "out/", "--hub", "hf", cwd=home)
        return SimpleNamespace(out=home / "out", stdout=result.stdout, stderr=result.stderr)

    return once("gpt2", make)


@pytest.fixture(scope="session")
def gpt2(gpt2_export):
    return tfexport.Client(gpt2_export.out, timeout=600)


@pytest.fixture(scope="session")
def distilgpt2_out(once):
    options = {"teacher": SMOL, "signatures": ["align", "generate", "generate_ids", "score"]}
    options["signatures"] += "align_ids", "offsets", "pieces"
    report = once("distil", lambda home: tfexport.export("distilbert/distilgpt2", home, **options))
    return report.path.parent


@pytest.fixture(scope="session")
def smol_out(once):
    return once("smol", lambda home: tfexport.export(SMOL, home, max_new_tokens=4)).path.parent


@pytest.fixture(scope="session")
def retrieval_outs(once):
    """A real embedder, exported whole, and a real reranker. The keys are their served names."""

    def out(repo, name):
        options = {"signatures": ["classify_pair"]} if name == "reranker" else {}
        return once(name, lambda home: tfexport.export(repo, home, **options)).path.parent

    return {name: out(repo, name) for repo, name in task_cases.SERVED.items()}


@pytest.fixture(scope="module")
def retrieval_server(retrieval_outs):
    names = [word for name in retrieval_outs for word in ("--name", name)]
    with commands.serving(*retrieval_outs.values(), *names) as server:
        yield server


@pytest.fixture(scope="session")
def tiny_model():
    """Fine-tuned with LoRA, so that every test of it is also a test of tuned weights."""
    import keras

    # This must not reach the export: rows with no seed stay random.
    keras.utils.set_random_seed(0)
    model = tiny.gpt2()
    model.backbone.enable_lora(rank=2)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(1.0), loss=loss, jit_compile=False)
    model.fit(
        ["The quick brown fox.", "Jumps over the dog."],
        batch_size=1,
        epochs=2,
        shuffle=False,
        verbose=0,
    )
    return model


@pytest.fixture(scope="session")
def tiny_report(tiny_model, once):
    options = {"max_new_tokens": 8, "max_text_bytes": 20_000, "new_token_limit": 1050}
    # The tests take their expected ids from calls of the tokenizer in Python.
    options |= {"match": "preset"}
    return once("tiny", lambda home: tfexport.export(tiny_model, home / "out", **options))


@pytest.fixture(scope="session")
def tiny_out(tiny_report):
    return tiny_report.path.parent


@pytest.fixture(scope="session")
def tiny_client(tiny_out):
    return tfexport.Client(tiny_out, batch_size=4096)


@pytest.fixture
def tiny_copy(tiny_out, tmp_path):
    return Path(shutil.copytree(tiny_out, tmp_path / "out"))


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """Tiny exports and job folders, as the first release of format 1 wrote them."""
    with tarfile.open(commands.ROOT / "tests/fixtures/stored_format_1.tar.xz") as archive:
        archive.extractall(home := tmp_path_factory.mktemp("stored"), filter="data")
    return home


@pytest.fixture(scope="session")
def toy_out(tmp_path_factory):
    """In a fresh process, since the recorded metadata names the graph's nodes."""
    out = tmp_path_factory.mktemp("toy") / "toy"
    subprocess.run([sys.executable, commands.ROOT / "tests/support/toy_model.py", out], check=True)
    return out


@pytest.fixture(scope="session")
def embedded(tiny_out):
    with commands.serving(tiny_out, "--engine", "embedded", "--name", "tiny") as server:
        yield server


@pytest.fixture(scope="session", params=commands.ENGINES)
def server(request, tiny_out):
    """The tiny model on each engine that is installed."""
    if request.param == "embedded":
        yield request.getfixturevalue("embedded")
        return
    with commands.serving(tiny_out, "--engine", request.param, "--name", "tiny") as started:
        yield started


@pytest.fixture(scope="session")
def other_python():
    """An interpreter from one of the extra environments that scripts/test.py builds."""

    def find(name):
        python = (
            Path(os.environ.get("TFEXPORT_TEST_ENVS", commands.ROOT)) / f".venv-{name}/bin/python"
        )
        assert python.exists(), "scripts/test.py --all builds this environment"
        return str(python)

    return find


@pytest.fixture(scope="session")
def pair_files(tmp_path_factory):
    """A student's and a teacher's `tokenizer.json`."""
    folder = tmp_path_factory.mktemp("pair")
    student, teacher = pairs.byte_level(**pairs.STUDENT), pairs.byte_level(**pairs.TEACHER)
    return pairs.saved(student, folder / "small.json"), pairs.saved(teacher, folder / "large.json")


@pytest.fixture(scope="module")
def sides(pair_files):
    """Not for the session: setting TensorFlow's seed frees the kernels of live tokenizers."""
    from tfexport.tools.targets import open_side

    return [open_side(file) for file in pair_files]


@pytest.fixture(scope="session")
def refused_file(tmp_path_factory):
    """One that Hugging Face `tokenizers` loads, and tfexport does not compile."""
    tokenizer = pairs.byte_level(**pairs.TEACHER, refused=True)
    return pairs.saved(tokenizer, tmp_path_factory.mktemp("refused") / "scripts.json")
