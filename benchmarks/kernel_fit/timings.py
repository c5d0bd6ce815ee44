"""The timing tables, and the rows of them that each form is fitted on."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

Rows = dict[str, NDArray[Any]]

FOLDS = 4
TOP_K = 8  # of every all-to-all that is fitted
NORMAL_HIDDEN = 7168  # an SM moves narrower tokens more slowly, and the form has no term for that


class Source(NamedTuple):
    table: str
    keep: pl.Expr
    shape: tuple[str, ...]  # rows that agree in these are held out together


_EXPERT = ("local_experts", "hidden", "intermediate")
_MESSAGE = ("tokens_per_gpu", "hidden")
_AIC = pl.col("source").str.starts_with("aic:")
_NORMAL = _AIC & (pl.col("mode") == "normal") & (pl.col("hidden") == NORMAL_HIDDEN)
_ONE_NODE = pl.col("nodes") == 1

SOURCES = {
    "gemm": Source("gemm", pl.lit(True), ("n", "k")),
    "fused_experts": Source("expert_ffn", pl.col("phase") == "fused", _EXPERT),
    # The other sources time the two GEMMs alone.
    "masked_experts": Source("expert_ffn", _AIC & (pl.col("phase") == "decode"), _EXPERT),
    "contiguous_experts": Source("expert_ffn", _AIC & (pl.col("phase") == "prefill"), _EXPERT),
    "mla_decode": Source("attention_decode", pl.col("kind") == "mla", ("batch", "context")),
    "gqa_decode": Source("attention_decode", pl.col("kind") == "gqa", ("batch", "context")),
    "mla_prefill": Source("attention_prefill", pl.col("kind") == "mla", ("batch", "seq_len")),
    "gqa_prefill": Source("attention_prefill", pl.col("kind") == "gqa", ("batch", "seq_len")),
    "sparse_attention": Source(
        "attention_sparse", _AIC & (pl.col("kernel") == "attention"), ("query_tokens", "context")
    ),
    "indexer": Source("attention_sparse", _AIC & (pl.col("kernel") == "indexer"), ("query_tokens", "context")),
    "low_latency": Source("all_to_all", _AIC & (pl.col("mode") == "low_latency") & _ONE_NODE, _MESSAGE),
    "normal": Source("all_to_all", _NORMAL & _ONE_NODE, _MESSAGE),
    "across_nodes": Source("all_to_all", _NORMAL & ~_ONE_NODE, _MESSAGE),
    "reduce": Source("all_reduce", pl.col("source").str.starts_with("aic:sglang"), ("bytes",)),
}


@cache
def _table(folder: Path, name: str) -> pl.DataFrame:
    table = pl.read_csv(folder / f"{name}.csv", infer_schema_length=None).rename({"kv_dtype": "dtype"}, strict=False)
    if name == "all_to_all":  # one value serves both directions, so each is a row
        table = pl.concat(
            table.filter(top_k=TOP_K).with_columns(time_us=pl.col(f"{way}_us"), way=pl.lit(way))
            for way in ("dispatch", "combine")
        )
    if not ((table["time_us"] > 0) & table["time_us"].is_finite()).fill_null(False).all():
        raise ValueError(f"{name}.csv has a time that is missing or not positive.")
    return table.with_columns(pl.col("gpu").str.to_lowercase())


def read(folder: Path, family: str, dtype: str | None = None, gpu: str | None = None) -> Rows:
    """The family's rows, each with a `fold`. A shape has the same fold on every GPU."""
    source = SOURCES[family]
    table = _table(folder, source.table).filter(source.keep)
    if dtype and "dtype" in table.columns:
        table = table.filter(dtype=dtype)
    shapes = table.select(pl.struct(source.shape).rank("dense")).to_series().to_numpy().astype(int) - 1
    table = table.with_columns(fold=np.random.default_rng(0).permutation(len(set(shapes)))[shapes] % FOLDS)
    if gpu:
        table = table.filter(gpu=gpu)
    if table.is_empty():
        raise ValueError(
            f"{source.table}.csv has no rows for {' '.join(name for name in (family, dtype, gpu) if name)}."
        )
    return {column.name: (column.cast(float) if column.dtype.is_numeric() else column).to_numpy() for column in table}


def take(rows: Rows, keep: NDArray[np.bool_]) -> Rows:
    return {name: column[keep] for name, column in rows.items()}
