import random
import re
import shlex

import pytest
import yaml

from costmodel import catalog
from moeplan.launch.reading.changes import flag_changes

GPU = catalog.gpu("h200")
LINES = {  # a program, its flags, and its YAML
    "old sglang": ("python -m sglang.launch_server", ["--tp 8", "--cuda-graph-max-bs 16"], {}),
    "sglang": (
        "sglang serve",
        ["--tp-size=16", "--attn-dp-size=16", "--moe-a2a-backend=deepep", "--speculative-algorithm=NEXTN"],
        {"max-running-requests": 512},
    ),
    "vllm": ("vllm serve m", ["-tp 8"], {}),
    "eager sglang": ("sglang serve", ["--tp 8", "--cuda-graph-bs 1 2 4", "--disable-cuda-graph"], {}),
    "eager vllm": (
        "vllm serve m",
        ["--enforce-eager", "--no-enable-chunked-prefill", """-cc '{"cudagraph_capture_sizes":[1,2]}'"""],
        {},
    ),
    "eager trtllm": ("trtllm-serve DeepSeek-V3", ["--tp_size 8"], {"cuda_graph_config": None}),
    "wide vllm": (
        "vllm serve m",
        [
            "--data-parallel-size 16",
            "--enable-expert-parallel",
            "--no-enable-prefix-caching",
            "--eplb-config.num_redundant_experts 16",
            """--speculative-config '{"method":"mtp","num_speculative_tokens":1}'""",
            """--kv_transfer_config '{"kv_connector":"NixlConnector","kv_role":"kv_consumer"}'""",
        ],
        {},
    ),
    "trtllm": ("trtllm-serve DeepSeek-V3", ["--tp_size 8", "--ep_size 8"], {}),
    "dynamo": (
        "python3 -m dynamo.trtllm --model-path DeepSeek-V3",
        ["--disaggregation-mode decode"],
        {"tensor_parallel_size": 8, "speculative_config": {"decoding_type": "MTP", "num_nextn_predict_layers": 2}},
    ),
}


def files(program, flags, config):
    variables = [flag for flag in flags if not flag.startswith("-")]
    words = [*variables, program, *(flag for flag in flags if flag not in variables)]
    if config:
        words.append("--config c.yaml")
    return {"run.sh": " ".join(words), "c.yaml": yaml.safe_dump(config)}


def applied(changes, flags, config):
    """As a user would make them."""
    flags = {re.split("[ =]", flag)[0]: flag for flag in flags}
    config = yaml.safe_load(yaml.safe_dump(config))
    for kind in ("remove", "change", "add"):
        for item in getattr(changes, kind):
            name = re.split("[ =:]", item)[0]
            table, key, value = flags, name, item
            if not (name.startswith("-") or name.isupper()):
                table = config
                *path, key = name.split(".")
                value = yaml.safe_load(item.partition(": ")[2])
                for part in path:
                    table = table.setdefault(part, {})
            assert (key in table) == (kind != "add"), item
            if kind == "remove":
                del table[key]
            else:
                table[key] = value
    return list(flags.values()), config


def other_settings(rng, settings, engine):
    gpus, pp = rng.choice([4, 8, 32]), rng.choice([1, 1, 2])
    stage = gpus // pp
    ep = rng.choice([1, stage])
    attention_tp = rng.choice([1, stage] if engine == "trtllm" else [1, stage, 2])
    library = rng.choice(["none", "deepep", "nvlink"]) if ep > 1 else "none"
    groups = [
        {"gpus": gpus, "pp": pp, "ep": ep, "attention_tp": attention_tp, "a2a_library": library},
        {"phase": rng.choice(["prefill", "decode", "aggregated"])},
        {"draft_tokens": rng.choice([0, 1, 3])},
        {"redundant_experts": rng.choice([0, 32]), "balancer": rng.random() < 0.5},
        {"microbatches": 1 if engine == "trtllm" else rng.choice([1, 2])},
        {"kv_dtype": rng.choice([None, "fp8", "fp4"])},
        {"prefix_cache": rng.random() < 0.5, "max_context": rng.choice([None, 9000])},
    ]
    wanted = settings.replace(**{name: value for group in rng.sample(groups, 3) for name, value in group.items()})
    batch, tokens = rng.choice([8, 300]), rng.choice([512, 20_000])
    return wanted.replace(
        cuda_graphs=wanted.phase == "prefill" or rng.random() < 0.5 or (engine == "trtllm" and settings.cuda_graphs),
        batch_per_gpu=None if wanted.phase == "prefill" else batch,
        tokens_per_gpu=None if wanted.phase == "decode" else tokens,
    )


@pytest.mark.parametrize("name", LINES)
def test_the_changed_line_reads_as_wanted(read, name):
    program, flags, config = LINES[name]
    (pool,) = read(files(program, flags, config)).pools
    rng = random.Random(0)
    nothing = flag_changes(pool, pool.settings, GPU)
    assert nothing.add == nothing.change == nothing.remove == nothing.unmet == []
    for _ in range(15):
        wanted = other_settings(rng, pool.settings, pool.engine)
        changes = flag_changes(pool, wanted, GPU)
        assert changes.unmet == []
        assert read(files(program, *applied(changes, flags, config))).pools[0].settings == wanted, changes


def test_changes_keep_the_lines_spelling_and_version(read):
    (pool,) = read("docker run lmsysorg/sglang:v0.5.10 sglang serve --tp=8 --max-running-requests=64").pools
    wanted = pool.settings.replace(attention_tp=1, batch_per_gpu=16)
    changes = flag_changes(pool, wanted, GPU)
    assert changes.add == ["--dp-size=8", "--enable-dp-attention"]
    assert (changes.change, changes.remove) == (["--max-running-requests=128"], [])


def test_other_keys_of_a_flags_json_stay(read):
    (pool,) = read("""vllm serve m --eplb-config '{"window_size":9,"num_redundant_experts":8}'""").pools
    (change,) = flag_changes(pool, pool.settings.replace(redundant_experts=16), GPU).change
    assert shlex.split(change) == ["--eplb-config", '{"window_size":9,"num_redundant_experts":16}']


def test_what_no_flag_gives_is_named(read):
    (pool,) = read("trtllm-serve m --tp_size 8").pools
    assert flag_changes(pool, pool.settings.replace(microbatches=2), GPU).unmet == ["microbatches"]


@pytest.fixture
def advice(read):
    """All that is added or changed, and what is removed with a minus before it."""

    def given(program, flags, config=None, **settings):
        (pool,) = read(files(program, flags, config or {})).pools
        wanted = pool.settings.replace(**settings)
        changes = flag_changes(pool, wanted, GPU)
        assert read(files(program, *applied(changes, flags, config or {}))).pools[0].settings == wanted
        return {*changes.add, *changes.change, *(f"- {name}" for name in changes.remove), *changes.notes}

    return given


def test_a_token_budget_comes_with_chunked_prefill(advice):
    assert "enable_chunked_prefill: true" in advice("trtllm-serve m", [], tokens_per_gpu=512)
    off = {"enable_chunked_prefill": False}
    assert "enable_chunked_prefill: true" in advice("trtllm-serve m", [], off, batch_per_gpu=8)
    flags = ["--no-enable-chunked-prefill", "--max-num-batched-tokens 32768"]
    assert "- --no-enable-chunked-prefill" in advice("vllm serve m", flags, tokens_per_gpu=512)
    assert advice("sglang serve", ["--chunked-prefill-size -1"], tokens_per_gpu=512) == {"--chunked-prefill-size 512"}


@pytest.mark.parametrize(
    ("graphs", "expected"),
    [
        ({"max_batch_size": 4}, {"cuda_graph_config.max_batch_size: 20"}),
        ({"max_batch_size": 64}, set()),
        (
            {"batch_sizes": [1, 2, 4]},
            {"cuda_graph_config.batch_sizes: [1,2,4,8,16,20]", "cuda_graph_config.enable_padding: true"},
        ),
    ],
)
def test_trtllms_graphs_follow_the_batch(advice, graphs, expected):
    config = {"max_batch_size": 4, "cuda_graph_config": graphs}
    found = advice("trtllm-serve m", ["--server_role generation"], config, batch_per_gpu=20)
    assert found == {"max_batch_size: 20", *expected}


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--max-cudagraph-capture-size 4", "--max-cudagraph-capture-size 12"),
        ("--cudagraph-capture-sizes 1 2 4", "--cudagraph-capture-sizes 1 2 4 8 12"),
        ("-cc.cudagraph_capture_sizes='[2, 4]'", "-cc.cudagraph_capture_sizes='[2,4,8,12]'"),
        (
            """-cc '{"mode":3,"cudagraph_capture_sizes":[4]}'""",
            """-cc '{"mode":3,"cudagraph_capture_sizes":[4,8,12]}'""",
        ),
        ("""-cc '{"max_cudagraph_capture_size":4}'""", """-cc '{"max_cudagraph_capture_size":12}'"""),
    ],
)
def test_vllms_graphs_count_draft_tokens(advice, flag, expected):
    assert expected in advice("vllm serve m", ["--max-num-seqs 4", flag], draft_tokens=2)
    assert expected in advice("vllm serve m", ["--max-num-seqs 4", flag], batch_per_gpu=12)


def test_the_compilers_other_keys_stay_unread(read):
    assert read("""vllm serve m -cc '{"cudagraph_mode":"FULL"}'""").unread_flags == []
    assert read("""vllm serve m -cc '{"mode":0}' -cc.backend=eager""").unread_flags == ["-cc", "-cc.backend"]


def test_sglangs_graphs_and_states_follow_the_batch(advice):
    flags = ["--max-running-requests 4", "--cuda-graph-bs 2 4", "--max-mamba-cache-size 12"]
    assert advice("sglang serve", flags, batch_per_gpu=8) >= {"--cuda-graph-bs 2 4 8", "--max-mamba-cache-size 24"}


@pytest.mark.parametrize(
    ("library", "name", "tokens"),
    [
        ("deepep", "DEEPEP", 256),
        ("deepep-v2", "DEEPEP_V2", 8192),
        ("mori", "MORI", 8192),
        ("nvlink", "FLASHINFER", 8192),
    ],
)
def test_a_new_all_to_all_gets_its_buffer(advice, library, name, tokens):
    flags = ["--tp 8", "--ep 8", "--attn-dp-size 8", "--max-running-requests 2048", "--chunked-prefill-size 65536"]
    found = advice("sglang serve", flags, a2a_library=library)
    assert f"SGLANG_{name}_NUM_MAX_DISPATCH_TOKENS_PER_RANK={tokens}" in found


def test_vllms_low_latency_buffer_and_queue_fit_the_batch(advice):
    flags = ["-dp 8", "-ep", "--disaggregation-mode decode", "--max-num-seqs 600", "--max-num-batched-tokens 8192"]
    found = advice("python -m dynamo.vllm --model m", flags, a2a_library="deepep")
    assert found >= {"--max-num-batched-tokens 600", "NVSHMEM_QP_DEPTH=1202"}


@pytest.mark.parametrize(
    ("program", "flag"),
    [
        ("vllm serve m", "--enforce-eager"),
        ("vllm serve m", "-O0"),
        ("vllm serve m", """--compilation-config '{"cudagraph_mode":"NONE"}'"""),
        ("sglang serve", "--disable-cuda-graph"),
        ("sglang serve", "--disable-decode-cuda-graph"),
        ("sglang serve", "--cuda-graph-backend-decode disabled"),
    ],
)
def test_flags_that_turn_graphs_off_are_read_and_removed(read, advice, program, flag):
    assert advice(program, [flag], cuda_graphs=True) == {f"- {flag.split()[0]}"}
    assert read(f"{program} {flag}").unread_flags == []
    assert read(f"{program} {flag} --disaggregation-mode prefill").pools[0].settings.cuda_graphs


def test_trtllms_graphs_are_off_with_null(advice):
    assert advice("trtllm-serve m", [], {"cuda_graph_config": None}, cuda_graphs=True) == {"- cuda_graph_config"}


@pytest.mark.parametrize(
    ("program", "flag", "note"),
    [
        ("sglang serve", "--attn-dp-size 8", "Before SGLang 0.5.23, write --dp-size 8 --enable-dp-attention for"),
        ("sglang serve --disable-cuda-graph", "--dp-size 8", "From SGLang 1.0 on, write --attn-dp-size 8 for"),
        ("python -m sglang.launch_server", "--dp-size 8", "From SGLang 1.0 on, write --attn-dp-size 8 for"),
    ],
)
def test_without_a_version_a_note_gives_the_other_spelling(advice, program, flag, note):
    found = advice(program, ["--tp 8"], attention_tp=1)
    assert flag in found
    assert any(text.startswith(note) for text in found)


def test_a_rewritten_flag_shows_where_its_secrets_go(advice):
    drafting = """-sc '{"model":"https://u:hush@h/m?s=hush","num_speculative_tokens":5,"token":"hush"}'"""
    found = advice("vllm serve m", [drafting], draft_tokens=2)
    assert drafting.replace("5", "2").replace("u:", "").replace("s=", "").replace("hush", "<as before>") in found
    assert "Keep your own value where a flag says <as before>." in found
    config = '{"kv_connector":"C","kv_role":"kv_producer","kv_connector_extra_config":{"a":"hush"}}'
    transfer = f"--kv-transfer-config '{config}'"
    found = advice("vllm serve m", [transfer], phase="decode", batch_per_gpu=8, tokens_per_gpu=None)
    assert transfer.replace("producer", "consumer").replace("hush", "<as before>") in found
    found = advice("vllm serve m", [transfer], host_cache_gib=64)
    assert '{"a":"<as before>"}' in str(found)
    assert "hush" not in str(found)
