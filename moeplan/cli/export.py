"""`moeplan export`."""

from pathlib import Path
from typing import Any

import click

from moeplan.cli.common import json_option, out_option, table, warn


@click.command("export")
@click.argument("plan", type=click.Path(path_type=Path))
@click.option(
    "--target",
    type=click.Choice(["shell", "slurm", "lws", "dynamo", "llm-d"]),
    default="shell",
    show_default=True,
    help="Shell scripts, a Slurm job, or Kubernetes manifests for LeaderWorkerSet, Dynamo or llm-d.",
)
@click.option(
    "--engine-version", metavar="VERSION", help="For SGLang: 1.0, 0.5.23, 0.5.20 or 0.5.10.  [default: the plan's]"
)
@click.option(
    "--model-path", metavar="PATH", help="The checkpoint on the nodes.  [default: the model's Hugging Face id]"
)
@click.option("--served-name", metavar="NAME", help="The model's name for clients.  [default: --model-path]")
@click.option("--trust-remote-code", is_flag=True, help="Run the checkpoint's own code. Kimi gets this by itself.")
@click.option(
    "--listen", metavar="ADDRESS", help="Shell and Slurm: where clients reach the router.  [default: 127.0.0.1]"
)
@click.option("--name", metavar="NAME", help="Of the job or the Kubernetes objects.  [default: moeplan]")
@click.option("--image", metavar="IMAGE", help="The engine's container.  [default: its own; on Slurm, none]")
@click.option("--prefill-image", metavar="IMAGE", help="The same for prefill.  [default: --image]")
@click.option("--router-image", metavar="IMAGE", help="For the router, or llm-d's sidecar.  [default: --image]")
@click.option("--benchmark-image", metavar="IMAGE", help="For the benchmark.  [default: --image]")
@click.option(
    "--weights-volume",
    metavar="SOURCE[:MOUNT]",
    help="A volume claim, mounted at /models, or a folder on the nodes, mounted at its own path.",
)
@click.option("--namespace", metavar="NAME", help="Kubernetes: the namespace.  [default: kubectl's]")
@click.option("--rdma", metavar="RESOURCE[=COUNT]", help="Kubernetes: each pod's RDMA devices, such as rdma/ib=8.")
@click.option("--node-selector", metavar="KEY=VALUE", multiple=True, help="Kubernetes: a label of the GPU nodes.")
@click.option("--prefill-node-selector", metavar="KEY=VALUE", multiple=True, help="Kubernetes: the same for prefill.")
@click.option("--router-url", metavar="URL", help="llm-d: where the benchmark finds the router.")
@click.option("--account", metavar="NAME", help="Slurm: the account.")
@click.option("--partition", metavar="NAME", help="Slurm: the partition.")
@click.option("--prefill-partition", metavar="NAME", help="Slurm: that of a plan's --prefill-gpu.")
@click.option("--time", metavar="HH:MM:SS", help="Slurm: the time limit.")
@out_option
@json_option
def command(plan: Path, out: Path, as_json: bool, **options: Any) -> None:
    """Write the scripts or manifests that launch a plan on SGLang, vLLM or TensorRT-LLM.

    PLAN is a plan.json or its folder. The files go under launch/, whose README says how to start them.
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
    click.echo(table([(heading, "Layout", "Experts", "Instances", "GPUs each", "Nodes each"), *rows], left=3))
    click.echo(f"\n{target.disclaimer}")
    click.echo(f"Wrote {len(result.files)} files; start with {out / FOLDER / 'README.md'}")
