"""`moeplan place`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from costmodel.errors import InputError
from costmodel.limits import MAX_LAYERS
from moeplan.cli.common import json_option, out_option, progress_bar, seed_option, warn
from moeplan.cli.help import Command
from moeplan.cli.options import count, text

if TYPE_CHECKING:
    from moeplan.documents.engine_placements import Running
    from moeplan.files.loads.counts import Loads
    from moeplan.files.loads.shapes import ReadAs

_FORMATS = ["sglang", "trtllm", "vllm-ascend", "vllm-ascend-legacy"]
_BY_DECODER_LAYER = ["sglang", "trtllm"]
TOPICS = {
    "How tokens reach the experts": ("nodes", "groups", "dispatch"),
    "Reading loads and writing an engine's file": ("read_as", "draft_layers"),
    "Predicting the throughput": ("gpu", "engine"),
    "Search": ("max_moves", "time_limit", "seed"),
}


@click.command("place", cls=Command, first=("gpus", "redundant", "model", "format", "start"), topics=TOPICS)
@click.argument("files", metavar="LOADS...", nargs=-1, required=True, type=click.Path(path_type=Path))
@count("--gpus", "The GPUs that the experts are spread over.  [required, unless --from states it]")
@count("--redundant", "Redundant experts in each layer.  [default: the fewest that divide evenly]")
@count("--nodes", "The nodes that the GPUs are in. --groups and --dispatch nearest need it.")
@count("--groups", "The model's routing groups, to keep each one with its replicas on one node.")
@click.option(
    "--dispatch",
    type=click.Choice(["even", "nearest"], case_sensitive=False),
    help="How the engine shares tokens among replicas.  [default: even; nearest for --format sglang across nodes]",
)
@click.option(
    "--time-limit",
    type=float,
    metavar="SECONDS",
    help="The solver's budget for all layers, counted in work so that runs repeat; 0 skips the solver.  "
    "[default: 0.04 a layer, at least 1]",
)
@click.option("--from", "start", type=click.Path(path_type=Path), help="Start from the placement that runs now.")
@count("--max-moves", "With --from, the most new experts to load per layer.")
@click.option(
    "--format",
    type=click.Choice(_FORMATS, case_sensitive=False),
    help="Also write the placement as this engine loads it.",
)
@text("--model", "MODEL", "A preset, Hugging Face id or config.json. With it, the throughput is predicted too.")
@text("--gpu", "GPU", "A preset or a hardware file.  [default: h800]")
@text("--engine", "ENGINE", "The serving engine.  [default: sglang]")
@click.option(
    "--read-as",
    type=click.Choice(["by-expert", "by-rank", "expert-ids", "numbered-rows"], case_sensitive=False),
    help="What the numbers in LOADS are, where that is unclear.  [default: as the file or --model shows]",
)
@click.option(
    "--draft-layers",
    type=click.IntRange(0, MAX_LAYERS),
    default=0,
    metavar="N",
    help="The MTP layers that the engine will run.",
)
@seed_option
@out_option
@json_option
def command(
    files: tuple[Path, ...],
    start: Path | None,
    format: str | None,
    model: str | None,
    read_as: ReadAs | None,
    draft_layers: int,
    out: Path,
    as_json: bool,
    **options: Any,
) -> None:
    """Place experts on GPUs, from recorded loads.

    LOADS are SGLang's recorder .pt or JSON, TensorRT-LLM's statistics folder, vLLM's routed expert ids, .npy or CSV.
    Each further file adds windows, and one placement stays balanced on all of them. It is compared with the running
    placement, or else with checkpoint order; with --model, in throughput too.

    \b
    Examples:
      moeplan place loads.npy --gpus 144 --redundant 32 --model deepseek-v3 --gpu h200
      moeplan place recorded.pt --gpus 32 --redundant 32 --nodes 4 --groups 8 --format sglang
      moeplan place today.pt --from moeplan-out/placement.json --max-moves 8 --model deepseek-v3
    """
    from moeplan.api.place import place
    from moeplan.cli.placement_summary import summary
    from moeplan.documents.engine_placements import check_engine_takes, engine_placement, read_running
    from moeplan.files.loads.reader import read_loads
    from moeplan.files.loads.shapes import Known
    from moeplan.files.models import resolve_model
    from moeplan.files.output import write_files

    loads = read_loads(files, Known(None if model is None else resolve_model(model), read_as, options["gpus"]))
    options = {name: value for name, value in options.items() if value is not None}
    if start:
        options = _continuing(read_running(start, loads), start, options)
    if format:
        check_engine_takes(format, loads)
        _check_layers(format, loads, draft_layers)
    if format == "sglang":
        options = _as_sglang_dispatches(options) | options
    with progress_bar("Placing") as progress:
        placement = place(loads, progress=progress, **options)

    texts = {"placement.json": placement.to_json()}
    if format:
        texts.update([engine_placement(placement, format, loads.model, draft_layers)])
    write_files(out, "place", texts, inputs=[*files, start] if start else files)
    if as_json:
        click.echo(texts["placement.json"], nl=False)
    else:
        click.echo(summary(placement, len(loads.counts)))
        click.echo("\nWrote " + ", ".join(str(out / name) for name in texts))


def _continuing(running: Running, path: Path, options: dict[str, Any]) -> dict[str, Any]:
    """The options, with what they leave open taken from the running placement."""
    stated = running.ours.model_dump(include={"nodes", "groups", "dispatch"}) if running.ours else {}
    if running.gpus is not None:
        if options.get("gpus", running.gpus) != running.gpus:
            raise InputError(
                f"{path} is for {running.gpus} GPUs, not {options['gpus']}. "
                "Leave --gpus out, or place afresh without --from."
            )
        stated["gpus"] = running.gpus
    return stated | options | {"start": running.slots}


def _as_sglang_dispatches(options: dict[str, Any]) -> dict[str, Any]:
    """To the nearest replica, which matters across nodes. Without --nodes, they are those of --gpu."""
    from moeplan.documents.hardware import resolve_gpu

    gpus = options.get("gpus", 1)
    node_gpus = resolve_gpu(options.get("gpu", "h800")).gpus_per_node
    nodes = options.get("nodes", gpus // math.gcd(gpus, node_gpus) if gpus > node_gpus else 1)
    if nodes <= 1 or options.keys() & {"dispatch", "groups"}:
        return {}
    return {"dispatch": "nearest", "nodes": nodes}


def _check_layers(format: str, loads: Loads, draft_layers: int) -> None:
    """An engine would load a file with shifted or missing layers, so say what is taken for granted."""
    from costmodel import catalog

    if loads.model and loads.model.mtp_layers and not draft_layers and format in ("trtllm", "vllm-ascend"):
        warn(f"the file is for running without MTP. With it, add --draft-layers {loads.model.mtp_layers}.")
    if loads.model or format not in _BY_DECODER_LAYER or loads.total_layers > len(loads.layers):
        return
    for preset in map(catalog.model, catalog.names("models")):
        if preset.dense_layer_ids and (preset.moe_layers, preset.experts) == loads.counts.shape[1:]:
            raise InputError(
                f"the {format} format counts dense layers too, and these loads look like the MoE layers of "
                f"{preset.name} without them. Give --model."
            )
    warn("the loads show no dense layers, so the file has none. If the model has some, give --model.")
