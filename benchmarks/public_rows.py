"""The public measurements that the shipped profile is fitted on."""

import warnings
from pathlib import Path

import numpy as np
import polars as pl

from costmodel import catalog
from costmodel.calibration.profile import Profile
from moeplan.api.measurements import read_measurements
from studies.calibration.data import Data
from studies.calibration.validation import with_evidence
from studies.points import Point

# The tables have no column for it: InferenceX draws its lengths at random, and the others fix theirs.
ARRIVALS = {
    "serving/inferencex.csv": "staggered",
    "serving/published.csv": "waves",
    "field/instances.csv": "waves",
    "field/fleets.csv": None,
    "field/more_instances.csv": "waves",
    "field/more_fleets.csv": None,
}


def public_rows(folder: Path) -> Data:
    with warnings.catch_warnings(action="ignore"):  # about the rows with an open loop, which are left out
        tables = [read_measurements([folder / name], {"arrivals": arrivals}) for name, arrivals in ARRIVALS.items()]
    return Data([row for rows in tables for row in rows])


def attention_ffn_rows(folder: Path) -> Data:
    """FastAFD's runs on GB200, but for the one in which the CPU did not run ahead. Answers grow to 512 tokens."""

    def point(row: dict) -> Point:
        gpus = row["attention_gpus"] + row["expert_gpus"]
        drafts = row["draft_tokens"]
        return Point(
            **{name: row[name] for name in ("expert_gpus", "microbatches", "draft_tokens", "accept_length")},
            model=catalog.model(row["model"]).with_draft_model("eagle3" if drafts else None),
            **{"gpu": catalog.gpu("gb200"), "engine": catalog.engine("sglang"), "phase": "decode", "gpus": gpus},
            **{"origin": "fastafd", "group": row["kind"], "expert_dtype": "fp8", "kv_dtype": "bf16"},
            a2a_library=None if row["expert_kernel"] == "fused" else row["expert_kernel"],
            batch_per_gpu=row["batch_per_attention_gpu"] * row["attention_gpus"] / gpus,
            context=row["input_len"] + 256,
            tpot_ms=row["step_ms"] / row["accept_length"],
        )

    runs = pl.read_csv(folder / "field/attention_ffn.csv").filter(pl.col("host_overlap") == 1)
    return Data([point(row) for row in runs.iter_rows(named=True)])


def with_attention_ffn(folder: Path, profile: Profile) -> Profile:
    """The profile with FastAFD's runs as evidence, under that engine's name. They move no coefficient."""
    data = attention_ffn_rows(folder)
    seen = with_evidence(data, np.ones(len(data), bool), profile.replace(evidence=())).evidence
    return profile.replace(evidence=(*profile.evidence, *(kind.replace(engine="fastafd") for kind in seen)))
