"""Generated problems, each the same for its seed. Their traces are synthetic."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from costmodel import catalog
from engine_check.checkpoints import checkpoint

ENGINES = {"mi355x": ["sglang", "vllm"]}
GPUS = ["h100", "h200", "h20", "b200", "gb200", "gb300", "mi355x"]
TRACE_REQUESTS = 2_000


def problem(seed: int, folder: Path, traces: Sequence[Path] = ()) -> dict[str, Any]:
    """The options of `optimize`. A trace is written into the folder, unless it is one of the recorded `traces`."""
    rng = np.random.default_rng(seed)

    def any_of(values: Sequence[Any]) -> Any:
        return values[rng.integers(len(values))]

    gpu = any_of(GPUS)
    options = {
        "model": any_of(catalog.names("models")),
        "gpu": gpu,
        "engine": any_of(ENGINES.get(gpu, ["sglang", "vllm", "trtllm"])),
        "slo": any_of(["none", "10tps", "20tps", "20tps", "30tps", "50tps", "80tps"]),
        "ttft": any_of([None, None, "1s", "3s", "10s"]),
        "mode": any_of([None, None, None, "aggregated"]),
        "prefer": any_of([None, None, "peak"]),
        "survive": any_of([None, None, None, None, 1]),
        "attain": any_of([None, None, None, None, 0.95, 0.99]),
    }
    options |= any_of([{"gpus": any_of([8, 16, 32, 72, 144, 400])}, {"demand": any_of([2, 10, 50, 250, 1000])}])
    if "demand" in options:
        options["headroom"] = any_of([None, None, None, None, 0, 0.3])

    lengths = {"input_len": any_of([200, 1000, 4000, 16_000, 64_000]), "output_len": any_of([30, 200, 1000, 4000])}
    traffic = any_of(["lengths"] * 5 + ["cached"] * 2 + ["trace"] * 2 + ["conversations"])
    if traffic == "trace":
        options["trace"] = any_of([*traces, None]) or _trace(rng, folder / f"trace-{seed}.jsonl")
    elif traffic == "conversations":
        options |= {"input_len": any_of([8000, 40_000]), "output_len": 500, "cache_hit": 0.9}
        options["conversations"] = any_of([300, 3000, 30_000])
    else:
        options |= lengths | {"cache_hit": any_of([0.5, 0.9]) if traffic == "cached" else None}
    options |= any_of([{}] * 6 + [{"expert_dtype": "fp8"}, {"model": _config(options["model"], folder)}])
    return {name: value for name, value in options.items() if value is not None}


def _config(name: str, folder: Path) -> str:
    """A preset as a user's own config.json, which names no checkpoint. DeepSeek-V4.1 is known only as a preset."""
    model = catalog.model(name)
    if model.drafts_in_parallel:
        return name
    return str(checkpoint(model, model.precision.experts, folder).folder / "config.json")


def _trace(rng: np.random.Generator, path: Path) -> Path:
    """Log-normal lengths, and a rate that swings by half."""
    pace = 1 + 0.5 * np.sin(np.linspace(0, 6 * np.pi, TRACE_REQUESTS))
    columns = {
        "timestamp": (rng.exponential(200, TRACE_REQUESTS) * pace).cumsum().round(),
        "input_length": rng.lognormal(np.log(rng.choice([500, 3000])), 0.8, TRACE_REQUESTS) + 1,
        "output_length": rng.lognormal(np.log(rng.choice([100, 600])), 0.7, TRACE_REQUESTS) + 2,
    }
    rows = zip(*(column.astype(int).tolist() for column in columns.values()), strict=True)
    path.write_text("\n".join(json.dumps(dict(zip(columns, row, strict=True))) for row in rows))
    return path


def recorded_traces(folder: Path | None) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix in (".csv", ".jsonl")) if folder else []


def flags(options: dict[str, Any]) -> str:
    """The options as on the command line, with a trace by its name alone."""
    return " ".join(f"--{name.replace('_', '-')} {getattr(value, 'name', value)}" for name, value in options.items())
