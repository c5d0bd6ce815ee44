"""`moeplan audit`."""

from pathlib import Path
from typing import Any

import click

from moeplan.cli.common import json_option, out_option
from moeplan.cli.options import problem_options


@click.command("audit")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--metrics",
    metavar="[ROLE=]SOURCE",
    multiple=True,
    help="A saved scrape, or the URL of an engine's metrics; repeatable. ROLE is prefill or decode.",
)
@click.option("--prometheus", metavar="URL", help="Read the metrics from this Prometheus server.")
@click.option("--window", default="1h", show_default=True, help="How far back Prometheus is read.")
@click.option(
    "--metrics-label",
    metavar="[ROLE:]NAME=VALUE",
    multiple=True,
    help="Only the series with this label; with ROLE, those of that pool.",
)
@click.option("--results", metavar="FILE", multiple=True, help="A benchmark of this deployment; repeatable.")
@click.option("--set", metavar="NAME=VALUE", multiple=True, help="A variable that the files use but do not define.")
@problem_options
@out_option
@json_option
def command(paths: tuple[Path, ...], out: Path, as_json: bool, **options: Any) -> None:
    """Say how a running deployment is doing, and what to change.

    PATH is a launch script, a pasted command, a Compose file, a manifest, or a folder of them. Nothing in it is run.
    It needs --gpu. The other options of `optimize` are for what the files and the metrics do not say.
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
    click.echo(result.to_json().rstrip() if as_json else summary(result, out))
