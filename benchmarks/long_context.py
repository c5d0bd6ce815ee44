"""Error on pipelines and context parallelism, by context length left out: python benchmarks/long_context.py DATA"""

from pathlib import Path

import click
import numpy as np
from accuracy import refits
from public_rows import public_rows

from moeplan.cli.common import table
from studies.calibration import validation
from studies.calibration.training import Trainer


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    """Every row within a factor of √2 of a length is left out with it, whatever its layout."""
    data = public_rows(folder)
    trainer = Trainer(data)
    split = np.array([point.splits_requests for point in data.points]) & ~data.of_fleet
    octave = np.round(np.log2([point.input_len or point.context or 1 for point in data.points])).astype(int)
    in_split_origin = np.isin(data.origins, data.origins[split])
    by_length = np.where(np.isin(octave, octave[split]) & (in_split_origin | (octave >= 15)), octave, 0)
    by_origin = np.where(in_split_origin, validation.folds(data, "origin") + 1, 0)
    for name, fold_of in ("length", by_length), ("origin", by_origin):
        result = validation.cross_validate(data, refits(trainer, fold_of))
        errors = np.abs(result.predicted / data.measured - 1)
        phases = np.array([p.phase for p in data.points])
        groups = {"all": split} | {phase: split & (phases == phase) for phase in sorted(set(phases[split]))}
        rows = [[group, str(mask.sum()), f"{np.median(errors[mask]):.1%}"] for group, mask in groups.items()]
        click.echo(table([[f"Each {name} left out", "Rows", "Median error"], *rows]))
        for point, seconds in zip(data.points, result.predicted / 1e3, strict=True):
            if point.pp and point.pair == "cpp-qwen":
                ttft_s = seconds if point.pp > 1 else (point.input_len or 0) / point.gpus / (seconds * 1e3)
                click.echo(f"Qwen3-235B, 128K, {point.pp} stages: {ttft_s:.1f} s")


if __name__ == "__main__":
    main()
