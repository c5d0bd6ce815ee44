"""Checks published model configs against independently computed sizes, and against the presets.

    python benchmarks/configs.py FOLDER

FOLDER has one subfolder per checkpoint, named `owner--name`, that holds its config.json.
"""

import sys
from pathlib import Path

import click

from costmodel import catalog
from costmodel.errors import InputError
from costmodel.specs.model import Model
from moeplan.cli.common import table
from moeplan.files.models import read_model

COLUMNS = ("Total B", "Active B", "KV BF16", "KV FP8", "Fixed bytes")
V3 = (671.03, 37.55, 70_272, 35_136, 0)
KIMI = (1026.41, 32.86, 70_272, 35_136, 0)
QWEN_235B = (235.09, 22.19, 192_512, 96_256, 0)
EXPECTED = {
    "DeepSeek-V3": V3,
    "DeepSeek-V3.1-NVFP4": V3,
    "DeepSeek-V3.2": (671.88, 38.40, 78_324, 48_068, 0),
    "DeepSeek-V4-Flash": (284.33, 13.80, 6_880, 3_850.25, 5_636_096),
    "DeepSeek-V4-Pro": (1572.99, 49.78, 9_848, 5_511.44, 7_995_392),
    "GLM-5-FP8": (743.91, 41.78, 100_152, 61_464, 0),
    "gpt-oss-120b": (116.79, 5.71, 36_864, 18_432, 4_718_592),
    "Kimi-K2-Instruct": KIMI,
    "Kimi-K2.5": KIMI,
    "Llama-4-Maverick-17B-128E-Instruct": (400.71, 17.18, 49_152, 24_576, 1_207_959_552),
    "MiniMax-M2.5": (228.69, 11.03, 253_952, 126_976, 0),
    "Mixtral-8x7B-v0.1": (46.70, 12.88, 131_072, 65_536, 0),
    "Qwen3-30B-A3B": (30.53, 3.35, 98_304, 49_152, 0),
    "Qwen3-235B-A22B": QWEN_235B,
    "Qwen3-235B-A22B-FP8": QWEN_235B,
    "Qwen3.5-397B-A17B": (396.35, 17.35, 30_720, 15_360, 192_061_440),
}
MUST_REFUSE = {"Kimi-K3", "MiniMax-M3", "Qwen3-32B"}
NOT_IN_A_CONFIG = {"name", "hf_ids", "aliases", "acceptance", "caveat"}


def figures(model: Model) -> tuple[float, ...]:
    per_token = model.kv_bytes_per_token("bf16")
    context = 2**20
    fixed = model.kv_bytes(context, "bf16") - per_token * context
    values = model.total_params / 1e9, model.active_params / 1e9, per_token, model.kv_bytes_per_token("fp8"), fixed
    return tuple(round(float(value), 2) for value in values)


def equals_preset(model: Model, hf_id: str) -> bool | None:
    if not catalog.find("models", hf_id):
        return None
    return model.model_dump(exclude=NOT_IN_A_CONFIG) == catalog.model(hf_id).model_dump(exclude=NOT_IN_A_CONFIG)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    configs = sorted(folder.glob("*/config.json"))
    if not configs:
        raise click.UsageError(f"no subfolder of {folder} has a config.json.")
    rows: list[list[object]] = [["Checkpoint", "Family", "Experts", *COLUMNS, "As expected", "Equals preset"]]
    refusals = []
    wrong = []
    for config in configs:
        owner, _, name = config.parent.name.rpartition("--")
        try:
            model = read_model(config)
        except InputError as error:
            refusals.append(str(error).replace(str(config), name))
            checks = [name not in EXPECTED]
        else:
            as_expected = figures(model) == EXPECTED[name] if name in EXPECTED else None
            same = equals_preset(model, f"{owner}/{name}")
            sizes = [f"{value:,.2f}".removesuffix(".00") for value in figures(model)]
            rows.append([name, model.family, model.precision.experts, *sizes, as_expected, same])
            checks = [as_expected is not False, same is not False, name not in MUST_REFUSE]
        if not all(checks):
            wrong.append(name)
    print(table(rows, left=3), "\nRefused:", *refusals, sep="\n")
    print(f"\n{len(rows) - 1} read, {len(refusals)} refused, {len(wrong)} wrong.", *wrong)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
