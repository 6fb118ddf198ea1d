"""Each tensor, setting, head and piece of code in a Hugging Face folder is used or refused."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support import checkpoints, seeded, task_parity
from tests.support import task_cases as cases
from tests.support.checkpoints import PROMPTS
from tests.support.encoders import assert_close
from tests.support.in_process import InProcess
from tfexport.errors import InputError
from tfexport.format.export_options import ExportOptions
from tfexport.sources.opening import open_source


def read_model(folder, **options):
    source = open_source(folder, **options)
    return source.model(source.tokenizer(), ExportOptions())


def configure(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def rewrite(folder, **changes):
    """None drops a tensor."""
    weights = load_file(file := folder / "model.safetensors") | changes
    save_file({name: value for name, value in weights.items() if value is not None}, file)


@pytest.fixture
def embedder(tmp_path):
    return seeded.write_folder(tmp_path, cases.recorded()["like_bge"])


@pytest.mark.parametrize(
    ("name", "auto_map"),
    [
        ("qwen3", {"AutoModel": "modeling_qwen3_bidirectional.Qwen3BidirectionalModel"}),
        # Code of one's own often keeps the stock class's names.
        ("qwen2", {"AutoModelForCausalLM": "modeling_qwen2.Qwen2ForCausalLM"}),
        ("llama", {"AutoConfig": "someone/else--configuration.Config"}),
        ("phi3", {"AutoModelForCausalLM": "modeling_phi3_v.Phi3VForCausalLM"}),
    ],
)
def test_a_folders_own_code_is_refused(tmp_path, name, auto_map):
    checkpoints.write_folder(tmp_path, name, auto_map=auto_map)
    with pytest.raises(InputError, match=r"code of its own: its auto_map.*--ignore-remote-code"):
        read_model(tmp_path)
    assert read_model(tmp_path, ignore_remote_code=True).network.generates


def test_code_that_transformers_has_adopted_is_not(tmp_path):
    own = {"AutoConfig": "configuration_phi3.Phi3Config"}
    own |= {"AutoModelForCausalLM": "microsoft/Phi-3--modeling_phi3.Phi3ForCausalLM"}
    assert read_model(checkpoints.write_folder(tmp_path, "phi3", auto_map=own)).network.generates


def test_a_module_from_outside_sentence_transformers_is_refused(embedder):
    modules = json.loads((file := embedder / "modules.json").read_text())
    modules[1]["type"] = "custom_st.Pooling"
    file.write_text(json.dumps(modules))
    with pytest.raises(InputError, match=r"custom_st\.Pooling.*--ignore-remote-code"):
        read_model(embedder)
    assert read_model(embedder, ignore_remote_code=True).network.sentence.poolings == ("cls",)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("llama", {"sliding_window": 4}, "sliding_window=4"),
        ("llama", {"embedding_multiplier": 12.0}, "embedding_multiplier=12.0"),
        ("llama", {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2]}}, "mrope_section"),
        ("gpt2", {"architectures": ["MyOwnGPT"]}, "MyOwnGPT.*--ignore-remote-code"),
    ],
)
def test_an_unknown_setting_is_refused_by_name(tmp_path, name, changes, message):
    with pytest.raises(InputError, match=message):
        read_model(checkpoints.write_folder(tmp_path, name, **changes))


def test_settings_that_change_no_answer_pass(tmp_path):
    harmless = {"unsloth_version": "2025.1", "attention_dropout": 0.1, "torch_dtype": "bfloat16"}
    harmless |= {"use_bidirectional_attention": False, "transformers.js_config": {"dtype": "q4"}}
    assert read_model(checkpoints.write_folder(tmp_path, "qwen3", **harmless)).network.generates


def test_the_family_is_the_one_that_transformers_resolves(tmp_path):
    kinds = ["full_attention", "sliding_attention"]
    layers = read_model(checkpoints.write_folder(tmp_path, "mistral", layer_types=kinds))
    assert [x.sliding_window for x in layers.network.weights.body.spec.layers] == [None, 6]


def test_an_unused_tensor_is_refused_by_name(tmp_path):
    checkpoints.write_folder(tmp_path, "llama", num_hidden_layers=1)
    with pytest.raises(InputError, match=r"layers\.1\..*config.json has no place"):
        read_model(tmp_path)

    checkpoints.write_folder(tmp_path, "qwen3")
    rewrite(tmp_path, **{"linear.weight": np.ones((8, 32), "float32")})
    with pytest.raises(
        InputError, match=r"no signature uses the tensor linear\.weight.*--backbone"
    ):
        read_model(tmp_path)
    assert "embed" in InProcess(tmp_path, backbone_only=True).manifest.signatures


def test_a_tied_table_may_be_saved_as_the_head_alone(tmp_path):
    checkpoints.write_folder(tmp_path, "gemma")
    table = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
    rewrite(tmp_path, **{"model.embed_tokens.weight": None, "lm_head.weight": table})
    (got,) = InProcess(tmp_path).client().generate_ids(PROMPTS[:1], max_new_tokens=4)
    assert got.token_ids == checkpoints.recorded()["gemma"]["continuations"][0]["ids"][:4]


def test_a_regression_gives_logits_and_no_probabilities(tmp_path):
    made = seeded.recorded()["bert_pairs"]
    configure(seeded.write_folder(tmp_path, made) / "config.json", problem_type="regression")
    rows = (ours := InProcess(tmp_path)).client().classify([x["text"] for x in made["texts"]])
    assert_close([row.logits for row in rows], [case["logits"] for case in made["texts"]])
    assert {row.probabilities for row in rows} == {None}
    ours.verify("serving_default", "classify_pair")


def test_a_reranker_that_trainer_marked_as_a_regression(tmp_path):
    made = cases.recorded()["reranker"]
    configure(seeded.write_folder(tmp_path, made) / "config.json", problem_type="regression")
    task_parity.check(InProcess(tmp_path).client(), made)


def test_the_transformer_may_be_in_a_subfolder(embedder):
    (inner := embedder / "0_Transformer").mkdir()
    for file in list(embedder.glob("*.*")):
        if file.name not in ("modules.json", "config_sentence_transformers.json"):
            file.rename(inner / file.name)
    modules = json.loads((file := embedder / "modules.json").read_text())
    modules[0]["path"] = inner.name
    file.write_text(json.dumps(modules))
    task_parity.check(InProcess(embedder).client(), cases.recorded()["like_bge"])


def test_an_embedders_serving_default_gives_its_own_vector(tmp_path):
    made = cases.recorded()["like_qwen3"]
    causal = {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True}
    ours = InProcess(seeded.write_folder(tmp_path, made | {"config": made["config"] | causal}))
    assert "generate" in ours.manifest.signatures and ours.manifest.default_signature == "encode"
    rows = ours.client().serving_default(made["texts"])
    assert_close([row.embedding for row in rows], dict(made["embeddings"])[None])


@pytest.mark.slow
def test_transformers_warning_about_mistrals_pattern_is_passed_on(gpt2_folder, tmp_path):
    """Transformers warns only of a vocabulary of over 100,000 entries that an old version saved."""
    pipeline = json.loads((gpt2_folder / "tokenizer.json").read_text())
    pipeline["model"]["vocab"] |= {f"Ġ{n}x": n for n in range(50_257, 100_100)}
    seeded.write_json(tmp_path / "tokenizer.json", pipeline)
    config = {"model_type": "mistral", "transformers_version": "4.50.0"}
    seeded.write_json(tmp_path / "config.json", config)

    def user_warnings(**settings):
        settings |= {"tokenizer_class": "TokenizersBackend"}
        seeded.write_json(tmp_path / "tokenizer_config.json", settings)
        source = open_source(tmp_path)
        return " ".join(source.tokenizer_warnings(source.tokenizer()))

    assert "incorrect regex pattern" in user_warnings()
    assert "incorrect regex pattern" not in user_warnings(fix_mistral_regex=False)
