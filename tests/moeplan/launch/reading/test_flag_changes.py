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
    words = [*variables, program, *(flag for flag in flags if flag not in variables), "--config c.yaml" * bool(config)]
    return {"run.sh": " ".join(words), "c.yaml": yaml.safe_dump(config)}


def applied(changes, flags, config):
    """As a user would make them."""
    flags, config = {re.split("[ =]", flag)[0]: flag for flag in flags}, yaml.safe_load(yaml.safe_dump(config))
    for kind in ("remove", "change", "add"):
        for item in getattr(changes, kind):
            name = re.split("[ =:]", item)[0]
            table, key, value = flags, name, item
            if not (name.startswith("-") or name.isupper()):
                table, (*path, key), value = config, name.split("."), yaml.safe_load(item.partition(": ")[2])
                for part in path:
                    table = table.setdefault(part, {})
            assert (key in table) == (kind != "add"), item
            table.pop(key) if kind == "remove" else table.update({key: value})
    return list(flags.values()), config


def other_settings(rng, own, engine):
    gpus, pp = rng.choice([4, 8, 32]), rng.choice([1, 1, 2])
    stage = gpus // pp
    ep, attention_tp = rng.choice([1, stage]), rng.choice([1, stage] + [2] * (engine != "trtllm"))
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
    wanted = own.replace(**{name: value for group in rng.sample(groups, 3) for name, value in group.items()})
    batch, tokens = rng.choice([8, 300]), rng.choice([512, 20_000])
    return wanted.replace(
        batch_per_gpu=None if wanted.phase == "prefill" else batch,
        tokens_per_gpu=None if wanted.phase == "decode" else tokens,
    )


@pytest.mark.parametrize("name", LINES)
def test_the_changed_line_reads_as_wanted(read, name):
    program, flags, config = LINES[name]
    (pool,), rng = read(files(program, flags, config)).pools, random.Random(0)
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
