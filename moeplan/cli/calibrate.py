"""`moeplan calibrate`."""

from pathlib import Path
from typing import Any

import click

from costmodel.errors import InputError
from costmodel.roles import ROLES
from moeplan.cli.common import json_option, out_option, progress_bar, seed_option, table
from moeplan.cli.options import instance_options


@click.command("calibrate")
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@instance_options
@click.option("--plan", type=click.Path(path_type=Path), help="The plan whose exported benchmark wrote FILES.")
@click.option("--calibration", metavar="FILE", help="An earlier profile to go on from.")
@click.option("--from-scratch", is_flag=True, help="Fit everything anew, as for the shipped profile.")
@seed_option
@out_option
@json_option
def command(
    files: tuple[Path, ...],
    plan: Path | None,
    calibration: str | None,
    from_scratch: bool,
    seed: int,
    out: Path,
    as_json: bool,
    **layout: Any,
) -> None:
    """Pull the model towards your own measurements.

    FILES are CSV files of points or fleets, or the JSON results of vLLM's or SGLang's benchmark: against one instance,
    whose layout the options give, or against an exported --plan. Three rows already help. Writes calibration.json,
    which --calibration takes.

    \b
    Examples:
      moeplan calibrate measured.csv
      moeplan calibrate --plan moeplan-out/plan.json benchmark.jsonl
      moeplan calibrate bench.jsonl --model deepseek-v3 --gpu h200 --phase aggregated --gpus 8 --attention-tp 8 --ep 1
    """
    from moeplan.api.measurements import read_measurements
    from moeplan.api.plan import load_plan
    from moeplan.documents.profile import resolve_profile
    from moeplan.documents.versions import json_by_rows
    from moeplan.files.output import write_files
    from studies.calibration import profiles as fitting
    from studies.calibration.data import Data
    from studies.calibration.validation import with_profile

    if from_scratch and calibration:
        raise InputError("--from-scratch starts from no profile. Drop it, or --calibration.")
    planned = load_plan(plan) if plan else None
    if planned and (given := [name for name, value in layout.items() if value is not None]):
        raise InputError(f"--plan gives the layout, so drop --{given[0].replace('_', '-')}.")
    data = Data(read_measurements(files, layout, planned))
    base = planned.problem.profile() if planned and not calibration else resolve_profile(calibration)
    with progress_bar("fits") as progress:
        profile = fitting.from_scratch(data, seed, progress) if from_scratch else fitting.calibrate(data, base)
    text = json_by_rows(profile.model_dump(mode="json"))
    write_files(out, "calibrate", {"calibration.json": text}, [*files, *([Path(calibration)] if calibration else [])])
    if as_json:
        click.echo(text.rstrip())
        return
    fits = {name: with_profile(data, own) for name, own in (("before", base), ("after", profile))}
    errors = [[name, f"{fit.accuracy(fit.half_widths(base.widths))[0].median_error:.1%}"] for name, fit in fits.items()]
    click.echo(table([[f"{len(data.rows):,} rows", "Median error"], *errors]))
    click.echo("\nThe fit saw these rows, so other layouts will be further off; `moeplan validate` checks those.")
    for gpu, engine in dict.fromkeys((point.gpu.name, point.engine.name) for point in data.probes):
        decodes = {p.role.decodes for p in data.probes if (p.gpu.name, p.engine.name) == (gpu, engine)}
        phases = [phase for phase, role in ROLES.items() if role.decodes in decodes]
        click.echo(f"It moves {', '.join(phases)} instances of every model on {gpu} with {engine}, and no others.")
    click.echo(f"Wrote {out / 'calibration.json'}; give it to --calibration.")
