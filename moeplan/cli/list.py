"""`moeplan list`."""

from typing import Any

import click

from moeplan.cli.common import echo_json, json_option, table


@click.command("list")
@click.argument("what", type=click.Choice(["models", "gpus", "engines"], case_sensitive=False))
@json_option
def command(what: str, as_json: bool) -> None:
    """Show the preset models, GPUs or engines.

    \b
    Example:
      moeplan list gpus
    """
    from costmodel import catalog

    rows = [_row(what, name) for name in catalog.names(what)]
    if as_json:
        echo_json({"format_version": 1, what: rows})
        return
    shown = [{key: value for key, value in row.items() if key not in ("hf_ids", "aliases")} for row in rows]
    cells = [[f"{value:,.6g}" if isinstance(value, float) else value for value in row.values()] for row in shown]
    click.echo(table([[key.replace("_", " ") for key in shown[0]], *cells], left=2))


def _row(what: str, name: str) -> dict[str, Any]:
    from costmodel import catalog

    if what == "gpus":
        return catalog.gpu(name).model_dump(exclude={"link_is_mesh", "nic_latency_us", "sms", "gpus_per_node"})
    if what == "engines":
        return catalog.engine(name).model_dump(include={"name", "about", "launcher"})
    model = catalog.model(name)
    return {
        "name": name,
        "attention": "+".join(model.attention_kinds),
        "total_b": round(model.total_params / 1e9, 2),
        "active_b": round(model.active_params / 1e9, 2),
        "experts": model.experts,
        "top_k": model.top_k,
        "expert_dtype": model.precision.experts,
        "kv_bytes_per_token": model.kv_bytes_per_token("bf16"),
        "mtp_layers": model.mtp_layers,
        "hf_ids": model.hf_ids,
        "aliases": model.aliases,
    }
