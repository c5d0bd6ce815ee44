"""What a result says of the instance that was asked for. It is taken for what it was, or else refused."""

import re
from collections.abc import Callable
from pathlib import Path

from costmodel import catalog
from costmodel.errors import InputError, warn
from costmodel.layout import FIELDS
from moeplan.api.benchmark_rows import check_engine, check_layout, check_model, decoding_figures, recorded_hit
from moeplan.api.tuning.results import figures_in
from moeplan.documents.hardware import resolve_gpu
from moeplan.files.models import resolve_model
from moeplan.files.results.reader import BenchResult
from studies.points import Point
from studies.tune.benchmark import LAYOUT, Benchmark, Cells, Figures
from studies.tune.sweep import prompts_per_pass

MODEL_FILE = "specs/moeplan-model.json"
GPU_FILE = "specs/moeplan-gpu.toml"
ELSEWHERE = "Run this benchmark's own launch files, or give that result to `moeplan calibrate`."
_SYSTEM = ("model", "gpu", "engine", "network", "draft_model")
_NOT_OF_THE_RUN = {*_SYSTEM, *Figures.model_fields, "group", "origin", "pair"}


def of_row(benchmark: Benchmark, asked: Point, cells: Cells) -> tuple[Cells, Figures]:
    """The columns and figures of a row of measured.csv. Its blank cells are as they were asked for."""
    id_ = cells.get("id", "without an id")
    _check_system(cells, asked, f"row {id_}")
    by_id = {run.columns["id"]: run.columns for run in benchmark.asked}
    if id_ not in by_id and re.fullmatch(r"benchmark-\d+-run-\d+", id_):
        raise InputError(f"row {id_} is of no benchmark that this folder asked for. {ELSEWHERE}")
    if id_ not in by_id and asked.role.batch_field not in cells:
        raise InputError(f"row {id_} is none of points.csv's. Give it an id from there, or {asked.role.batch_field}.")
    as_asked = by_id.get(id_) or {name: value for name, value in benchmark.asked[0].columns.items() if name != "id"}
    given = {name: value for name, value in cells.items() if name in Point.model_fields.keys() - _NOT_OF_THE_RUN}
    given |= _load_of(cells, as_asked, asked)
    given = {name: as_asked[name] if value == as_asked.get(name) else value for name, value in given.items()}
    columns = as_asked | given
    if columns["phase"] != as_asked["phase"]:
        raise InputError(
            f"row {id_} is of phase {columns['phase']}, and {as_asked['phase']} was asked for. {ELSEWHERE}"
        )
    if changed := [name for name in as_asked if name != "id" and not _is_near(columns[name], as_asked[name])]:
        warn(f"some rows differ from what was asked in {', '.join(changed)}. They count for what they say.")
    if set(changed) & set(LAYOUT):  # what followed from the layout no longer holds, unless it was changed too
        followed = {"packing", *(["accept_length"] if "draft_tokens" in changed else [])}
        columns = {name: value for name, value in columns.items() if name in changed or name not in followed}
    figures = figures_in(cells)
    tok_s_per_gpu = figures.tok_s_per_gpu
    if asked.role.decodes and figures.tpot_ms and tok_s_per_gpu:
        implied = 1e3 * columns["batch_per_gpu"] / figures.tpot_ms
        if tok_s_per_gpu > 2 * implied or (asked.role.receives_cache and tok_s_per_gpu < implied / 2):
            raise InputError(
                f"row {id_} has tok_s_per_gpu {tok_s_per_gpu:,.4g}, but its batch over its tpot_ms gives "
                f"{implied:,.4g}. Give output tokens for one GPU, milliseconds, and the batch that really ran."
            )
    return columns, figures


def _load_of(cells: Cells, as_asked: Cells, asked: Point) -> Cells:
    """A row's concurrency and batch. Where only one of them was changed, the other follows."""
    gpus, streams, batch = ((as_asked | cells).get(name, 0.0) for name in ("gpus", "concurrency", "batch_per_gpu"))
    if not asked.role.decodes:
        if streams < asked.gpus * (asked.tokens_per_gpu or 0) / asked.workload.new_len:
            raise InputError(f"a concurrency of {streams:g} does not fill a pass of prefill. Use that of points.csv.")
        return {"concurrency": streams}
    if _is_near(batch, as_asked["batch_per_gpu"]) and streams != as_asked["concurrency"]:
        batch = streams / gpus
    return {"batch_per_gpu": batch, "concurrency": round(batch * gpus, 1)}


def _is_near(value: object, asked: object) -> bool:
    if isinstance(value, int | float) and isinstance(asked, int | float):
        return abs(value - asked) <= 1e-3 * asked
    return value == asked


def _check_system(cells: Cells, asked: Point, where: str) -> None:
    """Refuses a row of another system. Our copies of a model or a GPU go by file name, since the folder may move."""
    our_files = {Path(MODEL_FILE).name, Path(GPU_FILE).name}
    given = {name: str(cells[name]) for name in _SYSTEM if name in cells and Path(cells[name]).name not in our_files}
    is_same: dict[str, Callable[[str], bool]] = {
        "model": lambda text: resolve_model(text).with_draft_model(asked.model.draft_model) == asked.model,
        "gpu": lambda text: resolve_gpu(text).name == asked.gpu.name,
        "engine": lambda text: catalog.engine(text).name == asked.engine.name,
        "network": lambda text: text == asked.gpu.network,
        "draft_model": lambda text: text == asked.model.draft_model,
    }
    if others := [name for name, text in given.items() if not is_same[name](text)]:
        raise InputError(f"{where} has {others[0]} {given[others[0]]}, which is not the plan's. {ELSEWHERE}")


def of_run(benchmark: Benchmark, asked: Point, run: BenchResult) -> tuple[Cells, Figures]:
    """A client's run, with the lengths, hits and batch that it had."""
    if run.tag and run.tag.layout != benchmark.layout_digest:
        raise InputError(f"{run.source} is of no benchmark that this folder asked for. {ELSEWHERE}")
    check_run(run, asked)
    columns = benchmark.asked[0].columns | {"id": Path(run.source).name, "input_len": run.input_len}
    columns["output_len"] = run.output_len
    if asked.role.prefills:
        columns["cache_hit"] = _cache_hit(run, asked)
    if not asked.role.decodes:
        return _of_prefill(benchmark, columns, run)
    if not run.tpot_ms:
        raise InputError(f"{run.source} has no time per output token. Run it with answers of several tokens.")
    run = run.as_requests_met_it()
    figures = decoding_figures(run, asked.gpus)
    columns |= {"batch_per_gpu": figures.pop("batch_per_gpu"), "concurrency": round(run.concurrency, 1)}
    if asked.role.prefills:
        columns["arrivals"] = "poisson" if run.paced else "staggered"
        figures["ttft_ms"] = run.ttft_ms
    if run.accept_length and asked.draft_tokens:
        columns["accept_length"] = run.accept_length
    return columns, Figures(**figures)


def check_run(run: BenchResult, asked: Point) -> None:
    """Refuses a run whose recorded server is not the one asked for. A prefill instance starts with decode's drafts."""
    check_engine(run, asked.engine.name, ELSEWHERE)
    check_model(run, asked.model, ELSEWHERE)
    layout = asked.model_dump(include={*FIELDS, "phase", "kv_dtype"}, exclude_none=True)
    layout = {name: value for name, value in layout.items() if asked.role.decodes or name != "draft_tokens"}
    check_layout(run, run.recorded.layout, layout, f"{{value}} was asked for. {ELSEWHERE}")
    if run.recorded.replicas > 1:
        raise InputError(f"{run.source} ran against {run.recorded.replicas} instances, not one. {ELSEWHERE}")


def _cache_hit(run: BenchResult, asked: Point) -> float:
    if run.tag:
        return run.tag.hit if run.cache_hit is None else run.cache_hit
    hit = recorded_hit(run)
    if hit is not None:
        return hit
    if asked.cache_hit:
        raise InputError(
            f"{run.source} does not record its cache hits, and {asked.cache_hit:.0%} were asked for. "
            "Run this benchmark's own client, or put the figures and cache_hit in measured.csv."
        )
    return 0.0


def _of_prefill(benchmark: Benchmark, columns: Cells, run: BenchResult) -> tuple[Cells, Figures]:
    """The columns and figures of a prefill run. Its TTFT is left out, since the prompts queue on purpose."""
    assert benchmark.pool
    new_len = run.input_len * (1 - columns["cache_hit"])
    if run.output_len > 2:
        raise InputError(f"{run.source} has answers of {run.output_len:,.0f} tokens. Run prefill with answers of one.")
    full = prompts_per_pass(benchmark.pool, new_len)
    if run.concurrency < full:
        raise InputError(
            f"{run.source} had {run.concurrency:,.0f} prompts in flight, and a full pass takes {full:,}. "
            "Run it with the concurrency in points.csv."
        )
    tok_s_per_gpu = run.output_tok_s / run.output_len * new_len / benchmark.gpus
    return columns | {"concurrency": round(run.concurrency, 1)}, Figures(tok_s_per_gpu=tok_s_per_gpu)
