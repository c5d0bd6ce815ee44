import json
import subprocess
import sys
from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub import errors

from costmodel import catalog
from costmodel.errors import InputError
from moeplan.files.models import resolve_model

CONFIG = {
    "model_type": "mixtral",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 32,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": 100,
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/config.json").write_text(json.dumps(CONFIG))
    return tmp_path / "tiny"


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """Stands in for Hugging Face: maps a file's name to its path, or to the error that fetching it raises."""
    files = {}

    def fetch(*where, **options):
        response = Mock(status_code=404, headers={})
        found = files.get(where[-1].rpartition("/")[2], errors.HfHubHTTPError("Not Found", response=response))
        if isinstance(found, Exception):
            raise found
        return str(found)

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", fetch)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args: None)
    return files


@pytest.mark.parametrize("name", catalog.names("models"))
def test_every_name_of_a_preset_finds_it_offline(name):
    preset = catalog.model(name)
    assert {resolve_model(text) for text in (name.upper(), *preset.aliases, *preset.hf_ids)} == {preset}


def test_an_id_has_its_checkpoints_precision():
    ids = "Qwen/Qwen3-235B-A22B", "Qwen/Qwen3-235B-A22B-FP8", "zai-org/GLM-5", "zai-org/GLM-5-FP8"
    assert [resolve_model(hf_id).precision.experts for hf_id in ids] == ["bf16", "fp8", "bf16", "fp8"]


def test_a_config_or_its_folder(folder):
    model = resolve_model(str(folder))
    assert (model.name, model.experts, model.hf_ids) == ("tiny", 8, ())
    shouted = {"Text_Config": {key.upper(): value for key, value in CONFIG.items()}}
    (folder / "config.json").write_text(json.dumps(shouted), "utf-16")
    assert resolve_model(str(folder / "config.json")) == model


def test_the_quantization_file_counts_locally_and_on_the_hub(folder, hub):
    hub["config.json"] = folder / "config.json"
    model = resolve_model("us/Tiny")
    assert (model.name, model.hf_ids, model.precision.experts) == ("Tiny", ("us/Tiny",), "bf16")
    hub["hf_quant_config.json"] = folder / "hf_quant_config.json"
    hub["hf_quant_config.json"].write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert resolve_model("us/Tiny").precision.experts == resolve_model(str(folder)).precision.experts == "nvfp4"


@pytest.mark.parametrize(
    ("filename", "settings", "method"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 16}, "gptq"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 16}, "awq"),
    ],
)
def test_older_quantizers_keep_their_settings_beside_the_config(folder, filename, settings, method):
    (folder / filename).write_text(json.dumps(settings))
    precision = resolve_model(str(folder)).precision
    assert (precision.experts, precision.formats.experts.block, precision.method) == ("int4", 16, method)


@pytest.mark.parametrize("filename", ["config.json", "hf_quant_config.json"])
@pytest.mark.parametrize("error", [errors.LocalEntryNotFoundError("offline"), TimeoutError()])
def test_a_failed_download_is_not_taken_for_a_missing_file(folder, hub, filename, error):
    hub |= {"config.json": folder / "config.json", filename: error}
    with pytest.raises(InputError, match=f"its {filename} could not be downloaded"):
        resolve_model("us/tiny")


def test_offline_the_cache_answers(folder, hub, monkeypatch):
    hub |= dict.fromkeys(["config.json", "hf_quant_config.json"], ConnectionError())
    cache = {"config.json": str(folder / "config.json"), "hf_quant_config.json": huggingface_hub._CACHED_NO_EXIST}
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda hf_id, filename: cache[filename])
    assert resolve_model("us/tiny").experts == 8


@pytest.mark.parametrize(
    ("text", "cause"),
    [("kimi-k25", "Did you mean 'kimi-k2.5'.*glm-5"), ("no/config.json", "does not exist"), ("a/b", "no config.json")],
)
def test_unknown_names(text, cause):
    with pytest.raises(InputError, match=cause):
        resolve_model(text)


def test_presets_and_output_need_no_slow_import(tmp_path):
    script = (
        "import pathlib, sys; from moeplan.documents import hardware; from moeplan.files import models, output;"
        "models.resolve_model('glm-5'); hardware.resolve_gpu('h20');"
        "output.write_files(pathlib.Path(), 'x', {}); output.write_files(pathlib.Path(), 'x', {});"
        "assert not {'polars', 'yaml', 'huggingface_hub', 'chardet'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


MISTRAL_LARGE_3 = {
    **{"dim": 7168, "n_layers": 61, "hidden_dim": 16384, "vocab_size": 131072, "tied_embeddings": False},
    **{"n_heads": 128, "n_kv_heads": 128, "head_dim": 192, "q_lora_rank": 1536, "kv_lora_rank": 512},
    **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    "moe": {"num_experts": 128, "num_experts_per_tok": 4, "num_shared_experts": 1, "expert_hidden_dim": 4096}
    | {"first_k_dense_replace": 3, "route_every_n": 1, "num_expert_groups": 1, "num_expert_groups_per_tok": 1},
}
MIXTRAL_8X7B = {
    **{"dim": 4096, "n_layers": 32, "hidden_dim": 14336, "vocab_size": 32000},
    **{"n_heads": 32, "n_kv_heads": 8, "head_dim": 128, "moe": {"num_experts": 8, "num_experts_per_tok": 2}},
}


@pytest.mark.parametrize(
    ("params", "billions", "kv_bytes"), [(MISTRAL_LARGE_3, (673, 40), 70_272), (MIXTRAL_8X7B, (47, 13), 131_072)]
)
def test_mistrals_params(tmp_path, params, billions, kv_bytes):
    (tmp_path / "params.json").write_text(json.dumps(params | {"quantization": {"qformat_weight": "fp8_e4m3"}}))
    model = resolve_model(str(tmp_path))
    assert (round(model.total_params / 1e9), round(model.active_params / 1e9)) == billions
    assert (model.kv_bytes_per_token("bf16"), model.precision.experts, model.caveat) == (kv_bytes, "fp8", None)
