"""`moeplan audit`."""

from pathlib import Path
from typing import Any

import click

from moeplan.cli.common import json_option, out_option, verbose_option
from moeplan.cli.help import Command
from moeplan.cli.options import SYSTEM_TOPICS, TRAFFIC_TOPICS, problem_options, text

TOPICS = {
    "Reading the files and the metrics": ("set", "window", "metrics_label"),
    "Targets": ("ttft",),
    **TRAFFIC_TOPICS,
    **SYSTEM_TOPICS,
    "Only for the best plan, which the deployment is compared with": (
        *("gpus", "nodes", "attain", "prefer", "survive", "max_instance_gpus"),
        *("mode", "pin", "search", "trials", "seed"),
    ),
}
# The files give the engine and the GPUs that run, an audit has no prices, and no engine could launch expert GPUs.
HIDDEN = ("demand", "headroom", "engine", "prefill_gpus", "prefill_price", "attention_ffn")
REWORDED = {
    "gpu": "The GPU that it runs on: a preset or a hardware file.  [required]",
    "slo": "The least speed per user (20tps), or the most time per token (50ms).  [default: its speed when full]",
    "gpus": "Plan for this many GPUs.  [default: those that run]",
    "nodes": "Plan for this many nodes.",
    "prefill_gpu": "The GPU that prefill runs on, if it is not --gpu.",
    "model": "A preset, a Hugging Face id, or a config.json or its folder.  [default: from the files]",
    "kv_dtype": "The KV cache: bf16, fp8 or fp4.  [default: from the files]",
    "engine_version": "The engine's release.  [default: from the files, or else the newest]",
    "host_cache_gib": "Host memory per node for the prefix cache.  [default: from the files]",
    "input_len": "The mean length of a prompt.  [default: as measured, or else 4383]",
    "output_len": "The mean length of an answer.  [default: as measured, or else 1210]",
    "cache_hit": "The share of prompt tokens that are cached.  [default: as measured]",
}


@click.command(
    "audit",
    cls=Command,
    first=("gpu", "slo", "metrics", "prometheus", "results"),
    topics=TOPICS,
    hidden=HIDDEN,
    reworded=REWORDED,
)
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(path_type=Path))
@text(
    "--metrics",
    "[ROLE=]SOURCE",
    "The URL of an engine's metrics, or a saved copy of them; may be repeated. ROLE is prefill or decode.",
    multiple=True,
)
@text("--prometheus", "URL", "Read the metrics from this Prometheus server.")
@click.option("--window", metavar="TIME", default="1h", show_default=True, help="How far back to read Prometheus.")
@text(
    "--metrics-label",
    "[ROLE:]NAME=VALUE",
    "Read only the series with this label. With ROLE, the label marks that pool's series.",
    multiple=True,
)
@text("--results", "FILE", "A benchmark's results for this deployment; may be repeated.", multiple=True)
@text("--set", "NAME=VALUE", "A variable that the files use but do not define.", multiple=True)
@problem_options
@out_option
@json_option
@verbose_option
def command(paths: tuple[Path, ...], out: Path, as_json: bool, verbose: bool, **options: Any) -> None:
    """Say how a running deployment is doing, and what to change.

    PATH is a launch script, a pasted command, a Compose file, a manifest, or a folder of them. Nothing in it is run.
    It needs --gpu. Most other options are for what the files and the metrics do not say.
    Writes audit.json, the deployment's own plan.json, and the best plan on its GPUs in best/.

    \b
    Examples:
      moeplan audit serve.sh --gpu h200 --slo 30tps --metrics http://localhost:30000/metrics
      moeplan audit k8s/ --gpu gb200 --slo 40ms --prometheus http://prometheus:9090 --window 6h
      moeplan audit compose.yaml --gpu b200 --results benchmark.json --loads recorded.pt
    """
    from moeplan.api.auditing.audit import audit
    from moeplan.cli.audit_summary import summary

    result = audit(paths, **options)
    result.save(out)
    click.echo(result.to_json().rstrip() if as_json else summary(result, out, verbose))
