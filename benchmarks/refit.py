"""Fits the shipped coefficients anew, and writes them into the package: python benchmarks/refit.py DATA"""

from pathlib import Path

import click
from public_rows import public_rows, with_attention_ffn

from costmodel.catalog import PRESETS
from moeplan.cli.common import progress_bar
from moeplan.documents.versions import json_by_rows
from studies.calibration.profiles import from_scratch


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    with progress_bar("fits") as progress:
        profile = with_attention_ffn(folder, from_scratch(public_rows(folder), progress=progress))
    (PRESETS / "profile.json").write_text(json_by_rows(profile.model_dump(mode="json", exclude_none=True)), "utf-8")
    click.echo(f"{len(profile.coefficients)} coefficients, {len(profile.evidence)} kinds of layout; {profile.centre}")


if __name__ == "__main__":
    main()
