"""`moeplan export`."""

from pathlib import Path

import click

from moeplan.cli.common import echo_json, json_option, out_option, table, warn


@click.command("export")
@click.argument("plan", type=click.Path(path_type=Path))
@click.option("--engine-version", metavar="VERSION", help="For SGLang: 0.5.10, 0.5.20 or 0.5.23.  [default: 1.0]")
@click.option(
    "--model-path", metavar="PATH", help="The checkpoint on the nodes.  [default: the model's Hugging Face id]"
)
@out_option
@json_option
def command(plan: Path, engine_version: str | None, model_path: str | None, out: Path, as_json: bool) -> None:
    """Write the scripts that launch a plan on SGLang, vLLM or TensorRT-LLM.

    PLAN is a plan.json or its folder. The files go under launch/, whose README says what runs on which node.

    \b
    Examples:
      moeplan export moeplan-out/plan.json
      moeplan export moeplan-out --engine-version 0.5.20 --model-path /models/DeepSeek-V3
    """
    from moeplan.api.export import FOLDER, launch_files
    from moeplan.api.plan import load_plan
    from moeplan.documents.wording import pool_text
    from moeplan.launch.render.readme import experts_text

    export = launch_files(load_plan(plan), engine_version, model_path)
    export.save(out)
    for note in export.notes:
        warn(note)
    if as_json:
        echo_json(export.document())
        return
    rows = [
        (f"{s.name}.sh", pool_text(s.pool), experts_text(s), s.pool.instances, s.pool.gpus, s.nodes)
        for s in export.launcher.deployment.services
    ]
    click.echo(table([("Script", "Layout", "Experts", "Instances", "GPUs each", "Nodes each"), *rows], left=3))
    click.echo(f"\n{export.launcher.disclaimer}")
    click.echo(f"Wrote {len(export.files)} files; start with {out / FOLDER / 'README.md'}")
