"""One problem on several GPUs, engines or models, ranked."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from costmodel.errors import Infeasible, InputError, unknown
from moeplan.api.optimize import optimize
from moeplan.api.plan import Plan
from moeplan.documents.problem import DTYPES, Problem
from optimizer.progress import Progress

VARIED = ("model", "gpu", "engine")
MAX_CASES = 200


class Comparison(NamedTuple):
    plans: dict[str, Plan]  # by label, best first
    infeasible: dict[str, str]  # why the others have no plan
    ranked_by: str


def compare(options: Mapping[str, Any], prices: str | None, progress: Progress) -> Comparison:
    """Ranks by cost where there are prices, else by the GPUs that a demand needs, else by throughput."""
    problems = _problems(options, prices)
    plans, infeasible = {}, {}
    for done, (label, problem) in enumerate(problems.items()):
        progress(done, len(problems))
        try:
            plans[label] = optimize(problem)
        except Infeasible as error:
            infeasible[label] = str(error)
    if not plans:
        raise Infeasible("nothing has a plan." + "".join(f"\n  {label}: {why}" for label, why in infeasible.items()))
    first = next(iter(problems.values()))
    ranked_by = "cost" if first.price else "GPUs" if first.demand else "goodput" if first.attain else "throughput"

    def rank(label: str) -> tuple[float, int, float]:
        plan = plans[label]
        tok_s, cost = plan.surviving_tok_s or plan.tok_s, plan.cost_per_million_tokens or 0.0
        tok_s = plan.goodput.tok_s if plan.goodput else tok_s
        if first.survive or first.attain:  # spare capacity is paid for, but its output is not counted on
            cost = (plan.cost_per_hour or 0.0) / (1 if first.demand else tok_s)
        return cost, plan.gpus.used if first.demand else 0, -tok_s

    return Comparison({label: plans[label] for label in sorted(plans, key=rank)}, infeasible, ranked_by)


def _problems(options: Mapping[str, Any], prices: str | None) -> dict[str, Problem]:
    """Every combination, resolved before any is solved, so that bad input is refused at once."""
    lists = {name: _listed(options.get(name, Problem.model_fields[name].default)) for name in VARIED}
    cases = [dict(zip(VARIED, values, strict=True)) for values in itertools.product(*lists.values())]
    if not 0 < len(cases) <= MAX_CASES:
        raise InputError(f"the lists make {len(cases)} cases; give 1 to {MAX_CASES}.")
    gpus = [_name(gpu) for gpu in lists["gpu"]]
    texts = {name: text for name in DTYPES if isinstance(text := options.get(name), str)}
    by_gpu = {name: _per_gpu(name, text, gpus) for name, text in texts.items()}
    if prices:
        by_gpu["price"] = _per_gpu("price", prices, gpus)
        if missing := [gpu for gpu in gpus if gpu not in by_gpu["price"]]:
            raise InputError(f"--price has none for {', '.join(missing)}. Add {missing[0]}=PRICE.")
    problems = {}
    for case in cases:
        label = " ".join(_name(case[name]) for name in VARIED if len(lists[name]) > 1) or _name(case["gpu"])
        own = {name: values.get(_name(case["gpu"])) for name, values in by_gpu.items()}
        problems[label] = Problem(**{**options, **case, **own}).resolved()
    return problems


def _name(value: Any) -> str:
    """A plan holds a model or GPU of the user's own as a table."""
    return str(value.get("name") if isinstance(value, Mapping) else value)


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str):
        return list(dict.fromkeys(part.strip() for part in value.split(",") if part.strip()))
    return value if isinstance(value, list) else [value]


def _per_gpu(option: str, text: str, gpus: list[str]) -> dict[str, str]:
    """From `2.5` for all, `2,3.5` in the order of the GPUs, or `h100=2,h200=3.5` for those that it names."""
    flag, parts = f"--{option.replace('_', '-')}", [part.strip() for part in text.split(",")]
    if not all("=" in part for part in parts):
        if len(parts) not in (1, len(gpus)):
            example = f"{gpus[0]}={parts[0].rpartition('=')[2]}"
            raise InputError(f"{flag} has {len(parts)} values for {len(gpus)} GPUs. Name them, as in {example}.")
        return dict(zip(gpus, itertools.cycle(parts), strict=False))
    named = {name.strip().lower(): value.strip() for name, _, value in (part.rpartition("=") for part in parts)}
    keys = {gpu: gpu.lower() if gpu.lower() in named else Path(gpu).stem.lower() for gpu in gpus}
    for name in named.keys() - set(keys.values()):
        raise InputError(f"{flag}: {unknown('GPU', name, gpus)}")
    return {gpu: named[key] for gpu, key in keys.items() if key in named}
