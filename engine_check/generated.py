"""Random problems, drawn from a seed, that cover the preset models on both engines."""

import math
import random
from collections.abc import Iterator
from itertools import count, product
from typing import Any

from costmodel import catalog
from engine_check.cases import DEFAULTS, MODES, Case
from engine_check.checking import Result
from engine_check.engines import ENGINES
from engine_check.exports import Checker

GPUS = ("h100", "h200", "h20", "b200", "gb200")
LENGTHS = ((128, 128), (200, 2000), (500, 500), (1000, 1000), (2000, 200), (4000, 1500), (8000, 1000), (30_000, 1000))
SLOS = ("10tps", "20tps", "30tps", "50tps")
MAX_CONTEXTS = (32_768, 65_536, 131_072)
WEIGHT_SHARE = 0.6  # of the memory of the smallest budget, for one copy of the model


def generated_case(seed: int, number: int) -> Case:
    """Every model meets every engine before any pair comes again."""
    pairs = list(product(catalog.names("models"), ENGINES))
    random.Random(seed).shuffle(pairs)
    name, engine = pairs[number % len(pairs)]
    model = catalog.model(name)
    draw = random.Random(f"{seed}/{number}")
    gpu, mode, slo = draw.choice(GPUS), draw.choice(MODES), draw.choice(SLOS)
    input_len, output_len = draw.choice(LENGTHS)
    expert_bytes = model.moe_layers * model.experts * model.expert_params * model.precision.formats.experts.bytes
    fewest = 2 ** max(0, math.ceil(math.log2(expert_bytes / (WEIGHT_SHARE * catalog.gpu(gpu).memory_bytes))))
    gpus = fewest * draw.choice((1, 2)) * (2 if mode == "disaggregated" else 1)
    options: dict[str, Any] = {"model": name, "gpu": gpu, "gpus": gpus, "engine": engine, "mode": mode, "slo": slo}
    options |= {"input_len": input_len, "output_len": output_len}
    if draw.random() < 0.3:
        options["max_context"] = min(draw.choice(MAX_CONTEXTS), model.max_context or MAX_CONTEXTS[-1])
    if draw.random() < 0.2:
        options["cache_hit"] = 0.6
    if draw.random() < 0.3:
        options["kv_dtype"] = "fp8"
    label = f"{number}/{name}/{gpus}x{gpu}/{engine}/{mode}/{input_len}+{output_len}"
    return Case(label, DEFAULTS | options)


def generated_results(checker: Checker, plans: int, seed: int, first: int) -> Iterator[Result]:
    """The results of generated problems, until `plans` of them have had a plan."""
    for number in count(first):
        result = checker.case(generated_case(seed, number))
        yield result
        refused = result.ended is not None and result.verdict == "refused"  # any other verdict waits for the engine
        if not refused:
            plans -= 1
        if not plans:
            return
