"""Fits the NVIDIA kernel presets on measured timings: python benchmarks/fit_kernels.py FOLDER [--write]"""

from pathlib import Path

import click
import numpy as np
from kernel_fit import presets, sm_sweep, solve
from kernel_fit.recipes import PRESETS, RECIPES, Key

from costmodel import catalog


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--write", is_flag=True, help="Rewrite the NVIDIA presets in costmodel/presets/kernels.")
def main(folder: Path, write: bool) -> None:
    """Fits the kernel presets on the timing tables in FOLDER."""
    try:
        fits = presets.fit_all(folder)
        sweep = list(sm_sweep.report(folder, fits[Key("hopper", "normal")].values))
    except (FileNotFoundError, ValueError) as error:
        raise click.ClickException(str(error)) from error
    print("Errors are median / p90, and changes of predicted time median / largest. * is assumed or borrowed.")
    by_family: dict[str, list[float]] = {}
    for preset in PRESETS:
        print(f"\n{preset}")
        for key in presets.keys(preset):
            found = fits[key]
            given = RECIPES[key].given
            values = " ".join(f"{name}={x:g}{'*' if name in given else ''}" for name, x in found.values.items())
            changes = presets.changes(folder, key, found.values)
            by_family.setdefault(key.family, []).extend(changes)
            error = solve.describe(found) if found.errors.size else ""
            print(f"  {key.family:18} {key.dtype or '':4} {values:58} {error:22}  {_change(list(changes))}")
    print("\nAll presets")
    for family, moved in by_family.items():
        print(f"  {family:18} {_change(moved)}")
    print("", *sweep, sep="\n")
    if write:
        for preset in PRESETS:
            (catalog.PRESETS / "kernels" / f"{preset}.toml").write_text(presets.toml(preset, fits), "utf-8")


def _change(changes: list[float]) -> str:
    return f"change {np.median(np.abs(changes)):5.1%} / {max(changes, key=abs):+6.1%}"


if __name__ == "__main__":
    main()
