"""One problem on several GPUs, engines or models, ranked."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from costmodel.errors import Infeasible, InputError, unknown
from moeplan.api.optimize import optimize
from moeplan.api.plan import Plan
from moeplan.documents.problem import Problem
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
    ranked_by = "cost" if first.price else "GPUs" if first.demand else "throughput"

    def rank(label: str) -> tuple[float, int, float]:
        plan = plans[label]
        return plan.cost_per_million_tokens or 0.0, plan.gpus.used if first.demand else 0, -plan.tok_s

    return Comparison({label: plans[label] for label in sorted(plans, key=rank)}, infeasible, ranked_by)


def _problems(options: Mapping[str, Any], prices: str | None) -> dict[str, Problem]:
    """Every combination, resolved before any is solved, so that bad input is refused at once."""
    lists = {name: _listed(options.get(name, Problem.model_fields[name].default)) for name in VARIED}
    cases = [dict(zip(VARIED, values, strict=True)) for values in itertools.product(*lists.values())]
    if not 0 < len(cases) <= MAX_CASES:
        raise InputError(f"the lists make {len(cases)} cases; give 1 to {MAX_CASES}.")
    price_of = _prices(prices, [_name(gpu) for gpu in lists["gpu"]]) if prices else {}
    problems = {}
    for case in cases:
        label = " ".join(_name(case[name]) for name in VARIED if len(lists[name]) > 1) or _name(case["gpu"])
        price = price_of[_name(case["gpu"])] if price_of else options.get("price")
        problems[label] = Problem(**{**options, **case, "price": price}).resolved()
    return problems


def _name(value: Any) -> str:
    """A plan holds a model or GPU of the user's own as a table."""
    return str(value.get("name") if isinstance(value, Mapping) else value)


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str):
        return list(dict.fromkeys(part.strip() for part in value.split(",") if part.strip()))
    return value if isinstance(value, list) else [value]


def _prices(text: str, gpus: list[str]) -> dict[str, str]:
    """From `2.5` for all, `2,3.5` in the order of the GPUs, or `h100=2,h200=3.5`."""
    parts = [part.strip() for part in text.split(",")]
    if not all("=" in part for part in parts):
        if len(parts) not in (1, len(gpus)):
            raise InputError(f"--price has {len(parts)} prices for {len(gpus)} GPUs. Name them, as in {gpus[0]}=2.5.")
        return dict(zip(gpus, itertools.cycle(parts), strict=False))
    named = {name.strip().lower(): price for name, _, price in (part.rpartition("=") for part in parts)}
    keys = {gpu: gpu.lower() if gpu.lower() in named else Path(gpu).stem.lower() for gpu in gpus}
    for name in named.keys() - set(keys.values()):
        raise InputError(f"--price: {unknown('GPU', name, gpus)}")
    if missing := [gpu for gpu in gpus if keys[gpu] not in named]:
        raise InputError(f"--price has none for {', '.join(missing)}. Add {missing[0]}=PRICE.")
    return {gpu: named[keys[gpu]] for gpu in gpus}
