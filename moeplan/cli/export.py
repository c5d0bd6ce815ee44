"""`moeplan export`."""

from pathlib import Path
from typing import Any

import click

from moeplan.cli.common import json_option, out_option, table, warn
from moeplan.cli.help import Command
from moeplan.cli.options import slurm_options, text

TOPICS = {
    "The model and its clients": ("served_name", "trust_remote_code"),
    "Containers": ("image", "prefill_image", "router_image", "benchmark_image", "weights_volume"),
    "Slurm": ("account", "partition", "prefill_partition", "time"),
    "Kubernetes": ("namespace", "rdma", "node_selector", "prefill_node_selector", "router_url"),
}


@click.command("export", cls=Command, first=("target", "model_path", "engine_version", "listen", "out"), topics=TOPICS)
@click.argument("plan", type=click.Path(path_type=Path))
@click.option(
    "--target",
    type=click.Choice(["shell", "slurm", "lws", "dynamo", "llm-d"]),
    default="shell",
    show_default=True,
    help="Shell scripts, a Slurm job, or Kubernetes manifests for LeaderWorkerSet, Dynamo or llm-d.",
)
@text("--engine-version", "VERSION", "SGLang's release: 1.0, 0.5.23, 0.5.20 or 0.5.10.  [default: the plan's]")
@text("--model-path", "PATH", "The checkpoint on the nodes.  [default: the model's Hugging Face id]")
@text("--served-name", "NAME", "The model's name for clients.  [default: --model-path]")
@click.option(
    "--trust-remote-code", is_flag=True, help="Let the engine run the checkpoint's code. Kimi gets this by itself."
)
@text("--listen", "ADDRESS", "Where clients reach the router, for shell and Slurm.  [default: 127.0.0.1]")
@text("--name", "NAME", "The name of the Slurm job or the Kubernetes objects.  [default: moeplan]")
@text("--image", "IMAGE", "The engine's container image.  [default: the engine's own; on Slurm, none]")
@text("--prefill-image", "IMAGE", "The image for prefill.  [default: --image]")
@text("--router-image", "IMAGE", "The image for the router, or for llm-d's sidecar.  [default: --image]")
@text("--benchmark-image", "IMAGE", "The image for the benchmark.  [default: --image]")
@text(
    "--weights-volume",
    "SOURCE[:MOUNT]",
    "Where the weights are: a volume claim, mounted at /models, or a folder on the nodes, mounted at its own path.",
)
@text("--namespace", "NAME", "The namespace.  [default: kubectl's]")
@text("--rdma", "RESOURCE[=COUNT]", "Each pod's RDMA devices, such as rdma/ib=8.")
@text("--node-selector", "KEY=VALUE", "A label of the GPU nodes; may be repeated.", multiple=True)
@text("--prefill-node-selector", "KEY=VALUE", "A label of the nodes for prefill.", multiple=True)
@text("--router-url", "URL", "Where the benchmark finds llm-d's router.")
@slurm_options
@text("--time", "HH:MM:SS", "The job's time limit.")
@out_option
@json_option
def command(plan: Path, out: Path, as_json: bool, **options: Any) -> None:
    """Write the scripts or manifests that launch a plan.

    PLAN is a plan.json or its folder, for SGLang, vLLM or TensorRT-LLM.
    The files go under launch/, whose README says how to start them.
    Set API_KEY when you start them, and clients need that key.

    \b
    Examples:
      moeplan export moeplan-out/plan.json
      moeplan export moeplan-out --engine-version 0.5.20 --model-path /models/DeepSeek-V3
      moeplan export moeplan-out --target slurm --account ml --time 4:00:00
      moeplan export moeplan-out --target dynamo --namespace serving --weights-volume models --rdma rdma/ib=8
    """
    from moeplan.api.export import FOLDER, export
    from moeplan.documents.wording import pool_text
    from moeplan.launch.render.readme import experts_text

    result = export(plan, **options)
    result.save(out)
    for note in result.notes:
        warn(note)
    if as_json:
        click.echo(result.to_json().rstrip())
        return
    target = result._launch.target
    heading, suffix = ("Script", ".sh") if options["target"] == "shell" else ("Pool", "")
    rows = [
        (s.name + suffix, pool_text(s.pool), experts_text(s), s.pool.instances, s.pool.gpus, s.nodes)
        for s in target.deployment.services
    ]
    click.echo(table([(heading, "Layout", "Expert placement", "Instances", "GPUs each", "Nodes each"), *rows], left=3))
    click.echo(f"\n{target.disclaimer}")
    click.echo(f"Wrote {len(result.files)} files; start with {out / FOLDER / 'README.md'}")
