"""Error with the experts on GPUs of their own, by model left out: python benchmarks/attention_ffn.py DATA"""

from pathlib import Path

import click
import numpy as np
from public_rows import attention_ffn_rows

from costmodel import catalog
from moeplan.cli.common import table

FACTORS = np.geomspace(0.2, 3, 25)  # on `fused_leak`, the one parameter that only these layouts have


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    """The shipped coefficients saw none of these rows. The parameter is fitted on the other models' decode rows."""
    data = attention_ffn_rows(folder)
    profile = catalog.profile()
    models = np.array([point.model.name for point in data.points])
    kinds = np.array([point.group for point in data.points])
    trials = (profile.replace(coefficients=profile.coefficients | {"fused_leak": factor}) for factor in FACTORS)
    errors = np.array([data.predict(trial) / data.measured - 1 for trial in trials])  # [factor, row]
    left_out = np.zeros(len(data))
    for model in set(models):
        best = np.abs(errors[:, (models != model) & (kinds == "decode")]).mean(axis=1).argmin()
        left_out[models == model] = errors[best, models == model]
    groups = {kind: kinds == kind for kind in dict.fromkeys(kinds)}
    groups |= {f"decode, {model}": (kinds == "decode") & (models == model) for model in sorted(set(models))}
    shipped = data.predict(profile) / data.measured - 1
    rows = [
        [name, str(mask.sum()), *(f"{np.median(np.abs(error[mask])):.1%}" for error in (left_out, shipped))]
        for name, mask in groups.items()
    ]
    click.echo(table([["Median error of the step", "Rows", "Model left out", "As shipped"], *rows]))


if __name__ == "__main__":
    main()
