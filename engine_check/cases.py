"""The problems that are planned, exported and checked."""

from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import moeplan
from costmodel import catalog
from costmodel.traffic import SHARED_PREFIX
from engine_check.engines import ENGINES

GPUS = {"h200": 64, "b200": 64, "gb200": 72}  # with the budget of each
TAKE_PLACEMENTS = ("sglang",)
MODES = ("disaggregated", "aggregated")
DEFAULTS = {"slo": "20tps", "search": "exhaustive", "model": "deepseek-v3", "gpu": "h800", "mode": "auto"}

SPLIT_DIFFERENTLY = {  # a model of each kind that the engines split in a way of its own
    "mla": "deepseek-v3.2",
    "compressed": "deepseek-v4-pro",
    "vision": "kimi-k2.5",
    "hybrid": "qwen3.5-397b-a17b",
    "minimax": "minimax-m2.5",
}
LONG = {"gpus": 32, "gpu": "h200", "input_len": 36_000, "output_len": 1000, "cache_hit": 0.8}
AGENTS = {"gpus": 72, "gpu": "gb200", "model": "kimi-k2.5", "input_len": 100_000, "output_len": 1000, "cache_hit": 0.9}
EAGLE = {"draft_model": "/models/eagle3"}


def _long(model: str, **fields: dict[str, int]) -> dict[str, Any]:
    """Long prompts that mostly repeat, with these pins for each phase."""
    pins = [f"{phase}.{name}={value}" for phase, values in fields.items() for name, value in values.items()]
    mode = "aggregated" if "aggregated" in fields else "disaggregated"
    return LONG | {"model": model, "mode": mode, "pin": pins}


LONG_CONTEXT: dict[str, dict[str, Any]] = {
    "128k": {"gpus": 128, "gpu": "h200", "slo": "30tps", "ttft": "10s", "input_len": 128_000, "output_len": 1000},
    "agents": AGENTS | EAGLE,
    "agents-drafting": AGENTS | EAGLE | {"max_context": 262_144, "pin": ["decode.draft_tokens=3"]},
    "pipeline-ep": _long("deepseek-v3", prefill={"gpus": 16, "pp": 2, "ep": 8, "attention_tp": 8}),
    "pipeline-three": _long("deepseek-v3", prefill={"gpus": 24, "pp": 3, "attention_tp": 8}),
    "pipeline-six": _long("deepseek-v3", prefill={"gpus": 24, "pp": 6, "attention_tp": 4}),
    "pipeline-dp": _long("deepseek-v3", prefill={"gpus": 16, "pp": 2, "ep": 8, "attention_tp": 1}),
    "pipeline-trays": _long("deepseek-v3", prefill={"gpus": 16, "pp": 8, "ep": 2}) | {"gpu": "gb200"},
    "pipeline-rack-dp": _long("deepseek-v3", prefill={"gpus": 8, "pp": 2, "ep": 4, "attention_tp": 1})
    | {"gpu": "gb200"},
    "pipeline-decode": _long("qwen3-235b-a22b-fp8", prefill={"pp": 2}, decode={"pp": 2}),
    **{f"pipeline-{name}": _long(model, prefill={"pp": 2}) for name, model in SPLIT_DIFFERENTLY.items()},
    "pipeline-aggregated": _long("kimi-k2", aggregated={"gpus": 16, "pp": 2, "attention_tp": 8}),
    "pipeline-windows": _long("gpt-oss-120b", aggregated={"gpus": 8, "pp": 4}),
    "prefill-cp-sparse": _long("deepseek-v3.2", prefill={"gpus": 8, "cp": 8}),
    "prefill-cp-tp": _long("glm-5", prefill={"gpus": 8, "cp": 4}) | {"gpu": "b200"},
    "prefill-cp-v4": _long("deepseek-v4-flash", prefill={"gpus": 16, "pp": 2, "cp": 8}),
    "prefill-cp-mla": _long("deepseek-v3", prefill={"gpus": 8, "cp": 8}) | {"allow_unconfirmed": True},
    "decode-cp": _long("deepseek-v3", decode={"attention_tp": 8, "cp": 8}),
    "decode-cp-blackwell": _long("kimi-k2.5", decode={"attention_tp": 8, "cp": 8}) | {"gpu": "b200"},
    "decode-cp-aggregated": _long("deepseek-v3", aggregated={"attention_tp": 8, "cp": 4, "draft_tokens": 1}),
    "decode-cp-gqa": _long("qwen3-235b-a22b-fp8", aggregated={"gpus": 8, "attention_tp": 8, "ep": 8, "cp": 2}),
    "draft-gqa": _long("qwen3-235b-a22b-fp8", aggregated={"draft_tokens": 2}) | EAGLE,
    "draft-windows": _long("gpt-oss-120b", decode={"draft_tokens": 2}) | EAGLE,
}
EXTRAS: dict[str, dict[str, Any]] = {
    "headline": {"gpus": 226},
    "nvfp4": {"gpus": 72, "gpu": "gb200", "expert_dtype": "nvfp4", "kv_dtype": "fp8"},
    "mixed-gpus": {"gpus": 32, "gpu": "h200", "prefill_gpu": "b200", "prefill_gpus": 16},
    "fp4-cache": {"gpus": 32, "gpu": "b200", "kv_dtype": "fp4"},
    "fp4-cache-gqa": {"gpus": 2, "gpu": "b200", "model": "qwen3-30b-a3b", "kv_dtype": "fp4"},
    "attention-tp-mtp": {"gpus": 64, "gpu": "h200", "pin": ["decode.attention_tp=4", "decode.draft_tokens=2"]},
    "two-trays": {"gpus": 64, "gpu": "gb200", "pin": ["decode.ep=32", "prefill.ep=8"]},
    "wide-kimi": {"gpus": 128, "gpu": "h200", "model": "kimi-k2"},
    "small-aggregated": {"gpus": 16, "gpu": "h200", "mode": "aggregated"},
    "gpt-oss-h100": {"gpus": 16, "gpu": "h100", "model": "gpt-oss-120b"},
    "v4-fp8-cache": {"gpus": 32, "gpu": "h200", "model": "deepseek-v4-flash", "kv_dtype": "fp8"},
    **{
        f"attention-tp-{name}": {"gpus": 32, "gpu": "h200", "model": model, "mode": "aggregated"}
        | {"pin": ["aggregated.gpus=16", "aggregated.ep=16", "aggregated.attention_tp=2"]}
        for name, model in SPLIT_DIFFERENTLY.items()
    },
    "gpt-oss-a100": {"gpus": 1, "gpu": "a100", "model": "gpt-oss-120b", "slo": "5tps"},
    "v4-pro-tp8": {"gpus": 8, "gpu": "h200", "model": "deepseek-v4-pro", "mode": "aggregated"}
    | {"pin": ["aggregated.attention_tp=8", "aggregated.ep=1"]},
    "v4-pro-h100": {"gpus": 16, "gpu": "h100", "model": "deepseek-v4-pro", "slo": "80tps"},
    "many-slots": {"gpus": 32, "gpu": "h200", "model": "deepseek-v4-flash", "kv_dtype": "fp8"}
    | {"pin": ["prefill.gpus=2", "prefill.ep=2", "prefill.redundant_experts=2"]},
    **{f"long-{name}": options for name, options in LONG_CONTEXT.items()},
}
STATES: dict[str, dict[str, Any]] = {  # where an engine keeps much more for a request than its tokens
    "state-slots-sglang-qwen35": {"engine": "sglang", "model": "qwen3.5-35b-a3b", "gpus": 1, "gpu": "h200"}
    | {"mode": "aggregated", "input_len": 1000, "output_len": 1000, "pin": ["aggregated.draft_tokens=0"]},
    "state-slots-vllm-122b": {"engine": "vllm", "model": "qwen3.5-122b-a10b", "gpus": 4, "gpu": "h100"}
    | {"mode": "aggregated", "input_len": 500, "output_len": 2000, "slo": "40tps"},
    "v4-inflight-flash-h20": {"engine": "vllm", "model": "deepseek-v4-flash", "gpus": 8, "gpu": "h20"}
    | {"mode": "disaggregated", "input_len": 30_000, "output_len": 1000, "max_context": 131_072, "slo": "30tps"},
}
# All on Hopper, so that each engine is imported once.
SAMPLE = (
    "headline/sglang",
    "headline/sglang/loads",
    "headline/vllm",
    "small-aggregated/sglang",
    "long-pipeline-ep/sglang/loads",
    "long-pipeline-ep/vllm",
    "gpt-oss-h100/sglang/loads",
    "gpt-oss-h100/vllm",
    "qwen3-30b-a3b/h200/sglang/disaggregated",
)


@dataclass(frozen=True)
class Case:
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    recorded: bool = False

    def problem(self, work: Path) -> moeplan.Problem:
        problem = moeplan.Problem(**self.options)
        if problem.resolved().cache_hit and not problem.conversations:  # so that every layout keeps its prefix cache
            problem = problem.replace(conversations=SHARED_PREFIX)
        if not self.recorded:
            return problem
        model = problem.model_spec()
        path = work / "loads.npy"
        np.save(path, np.random.default_rng(0).lognormal(5, 0.65, (model.moe_layers, model.experts)).round())
        return problem.replace(loads=(path,))


def cases() -> list[Case]:
    """Every case, and each once more with recorded loads where the engine takes a placement."""
    problems = {
        f"{model}/{gpu}/{engine}/{mode}": {
            "model": model,
            "gpu": gpu,
            "gpus": GPUS[gpu],
            "engine": engine,
            "mode": mode,
        }
        for model, gpu, engine, mode in product(catalog.names("models"), GPUS, ENGINES, MODES)
    }
    problems |= {f"{name}/{engine}": EXTRAS[name] | {"engine": engine} for name, engine in product(EXTRAS, ENGINES)}
    problems |= STATES
    return [
        Case(f"{name}/loads" if recorded else name, DEFAULTS | options, recorded)
        for name, options in problems.items()
        for recorded in (False, True)
        if not recorded or options["engine"] in TAKE_PLACEMENTS
    ]
