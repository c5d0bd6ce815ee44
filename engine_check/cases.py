"""The problems that are planned, exported and checked."""

from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import moeplan
from costmodel import catalog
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
EXTRAS: dict[str, dict[str, Any]] = {
    "headline": {"gpus": 226},
    "nvfp4": {"gpus": 72, "gpu": "gb200", "expert_dtype": "nvfp4", "kv_dtype": "fp8"},
    "mixed-gpus": {"gpus": 32, "gpu": "h200", "prefill_gpu": "b200", "prefill_gpus": 16},
    "fp4-cache": {"gpus": 32, "gpu": "b200", "kv_dtype": "fp4"},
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
}
# All on Hopper, so that each engine is imported once.
SAMPLE = (
    "headline/sglang",
    "headline/sglang/loads",
    "headline/vllm",
    "small-aggregated/sglang",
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
        if not self.recorded:
            return problem
        model, path = problem.model_spec(), work / "loads.npy"
        np.save(path, np.random.default_rng(0).lognormal(5, 0.65, (model.moe_layers, model.experts)).round())
        return problem.replace(loads=(path,))


def cases() -> list[Case]:
    """Each also with recorded loads, where the engine takes a placement."""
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
    return [
        Case(name + "/loads" * recorded, DEFAULTS | options, recorded)
        for name, options in problems.items()
        for recorded in (False, True)
        if not recorded or options["engine"] in TAKE_PLACEMENTS
    ]
