"""Compares how moeplan reads each MoE architecture in transformers with the model that transformers builds.

    python benchmarks/architectures PYTHON [NAME ...]

PYTHON has PyTorch and transformers; docs/internals/engine-check.md says how to install them.
Each config is read as transformers saves it.
"""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import click

from costmodel.errors import InputError
from costmodel.specs import Attention, Compressed, Gqa, Linear, Mla, Model
from costmodel.specs.hf.config import model_from_config
from moeplan.cli.common import table

# A share of the active parameters, since a wrong attention would vanish beside all the experts.
PARAMS_TOLERANCE = 0.003


def cached(a: Attention, tokens: int) -> float:
    """Elements of one layer's cache, as transformers keeps it: in one format, and a window less its newest token."""
    cache = a.cache("bf16")
    if isinstance(a, Linear):
        state = a.replace(state_element_bytes=2).cache("bf16").state
        return state / 2 + a.conv_channels  # it also keeps the convolution's newest input
    if isinstance(a, Mla):
        return tokens * (a.entry_bytes("bf16") / 2 + (a.indexer.head_dim if a.indexer else 0))
    assert isinstance(a, Gqa | Compressed)
    return (cache.per_token * tokens + cache.per_window_token * min(tokens, cache.window - 1)) / 2


def faults(model: Model, built: dict[str, Any]) -> list[str]:
    found = []
    if abs(model.total_params - built["params"]) > PARAMS_TOLERANCE * model.active_params:
        found.append(f"{model.total_params:,} parameters, not {built['params']:,}")
    theirs = {int(tokens): size for tokens, size in built.get("cached", {}).items()}
    ours = {tokens: sum(a.layers * cached(a, tokens) for a in model.attention) for tokens in theirs}
    if isinstance(model.attention[0], Compressed):  # a compressor's state is not counted, so compare the growth
        theirs, ours = (
            {tokens: size - min(sizes.values()) for tokens, size in sizes.items()} for sizes in (theirs, ours)
        )
    return found + [f"{ours[n]:,.0f} cached at {n} tokens, not {theirs[n]:,}" for n in theirs if ours[n] != theirs[n]]


def judge(built: dict[str, Any]) -> tuple[str, str]:
    """The verdict, and its detail."""
    try:
        model = model_from_config(built["config"], built["architecture"], where="")
    except InputError as error:
        return "refused", str(error).removeprefix(": ").partition(". ")[0][:110]
    if "params" in built and (wrong := faults(model, built)):
        return "wrong", "; ".join(wrong)
    if "fault" in built:
        return "unchecked", f"transformers fails: {built['fault']:.80}"
    apart = abs(model.total_params - built["params"]) / built["params"]
    return "read", f"{model.family}, {model.total_params / 1e9:,.2f}B, {apart:.4%} apart"


def counts(verdicts: list[str]) -> str:
    number = Counter(verdicts)
    return ", ".join(f"{number[verdict]} {verdict}" for verdict in ("read", "refused", "wrong", "unchecked"))


@click.command(help=__doc__)
@click.argument("python", type=click.Path(exists=True, dir_okay=False))
@click.argument("names", nargs=-1)
@click.option("--vary", is_flag=True, help="Also change each flag and size in turn, and compare the parameters.")
def main(python: str, names: tuple[str, ...], vary: bool) -> None:
    command = [python, str(Path(__file__).with_name("oracle.py")), *names]
    if vary:
        command.append("--vary")
    lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    judged = [(built, *judge(built)) for built in map(json.loads, lines)]
    rows = [
        [f"{built['architecture']} {built.get('change', '')}", verdict, detail]
        for built, verdict, detail in judged
        if "change" not in built or verdict == "wrong"
    ]
    print(table([["Architecture", "Verdict", ""], *rows], left=3))
    print("\nArchitectures:", counts([verdict for built, verdict, _ in judged if "change" not in built]))
    if vary:
        print("With one key changed:", counts([verdict for built, verdict, _ in judged if "change" in built]))
    sys.exit(any(verdict == "wrong" for _, verdict, _ in judged))


if __name__ == "__main__":
    main()
