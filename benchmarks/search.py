"""Optuna against the exhaustive search on varied problems: python benchmarks/search.py"""

import click
import numpy as np

from costmodel import catalog
from moeplan import Infeasible, Problem, optimize


@click.command(help=__doc__)
@click.option("--problems", default=30, show_default=True)
def main(problems: int) -> None:
    rng = np.random.default_rng(0)
    shortfalls = []
    while len(shortfalls) < problems:
        options = {kind: str(rng.choice(catalog.names(f"{kind}s"))) for kind in ("model", "gpu", "engine")}
        if len(shortfalls) % 2:
            options["model"] = "deepseek-v3"
        options |= {"slo": f"{rng.integers(10, 60)}tps", "gpus": str(rng.integers(32, 1000))}
        try:
            found, best = (
                optimize(Problem(**options, prefer="peak", search=search)) for search in ("optuna", "exhaustive")
            )
        except Infeasible:
            continue
        shortfalls.append(1 - found.tok_s / best.tok_s)
        figures = f"{shortfalls[-1]:.3%} short, gap {found.optimality_gap:.2%}, {found.trials} trials"
        click.echo(f"{' '.join(options.values()):<52} {figures}")
    click.echo(f"Worst of {problems}: {max(shortfalls):.3%} short of the exhaustive search")


if __name__ == "__main__":
    main()
