"""From `compare`'s options to the problem of each row."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from costmodel.errors import InputError, unknown
from costmodel.specs import Spec
from moeplan.api.precision import lower_precisions
from moeplan.documents.problem import DTYPES, Problem

VARIED = ("model", "gpu", "engine")
BY_GPU = (*DTYPES, "price")
MAX_CASES = 200


class Case(NamedTuple):
    label: str
    problem: Problem
    lowered: dict[str, str]  # the dtypes that are below the checkpoint's, by option


def cases(options: Mapping[str, Any], lower_precision: bool) -> list[Case]:
    """Every combination. With `lower_precision`, each comes again in its lowest dtypes, but for those given."""
    result = []
    for label, problem in _problems(options).items():
        result.append(Case(label, problem, {}))
        lower = lower_precisions(problem) if lower_precision else {}
        if lowered := {name: dtype for name, dtype in lower.items() if name not in problem.model_fields_set}:
            study = f"{problem.study}-lower" if problem.study else None  # a study holds one problem
            result.append(Case(f"{label} (lower precision)", problem.replace(**lowered, study=study), lowered))
    return result


def _problems(options: Mapping[str, Any]) -> dict[str, Problem]:
    """Every combination, resolved before any is solved, so that bad input is refused at once."""
    lists = {name: _listed(options.get(name, Problem.model_fields[name].default)) for name in VARIED}
    combinations = [dict(zip(VARIED, values, strict=True)) for values in itertools.product(*lists.values())]
    if not 0 < len(combinations) <= MAX_CASES:
        raise InputError(f"the lists make {len(combinations)} cases; give 1 to {MAX_CASES}.")
    gpus = [_name(gpu) for gpu in lists["gpu"]]
    by_gpu = {name: _per_gpu(name, options[name], gpus) for name in BY_GPU if options.get(name) is not None}
    if missing := [gpu for gpu in gpus if gpu not in by_gpu.get("price", gpus)]:
        raise InputError(f"--price has none for {', '.join(missing)}. Add {missing[0]}=PRICE.")
    problems = {}
    for case in combinations:
        label = " ".join(_name(case[name]) for name in VARIED if len(lists[name]) > 1) or _name(case["gpu"])
        gpu_options = {name: values.get(_name(case["gpu"])) for name, values in by_gpu.items()}
        problems[label] = Problem(**{**options, **case, **gpu_options}).resolved()
    return problems


def _name(value: Any) -> str:
    """The name of a model, GPU or engine. A plan holds one of the user's own as a table."""
    return str(dict(value).get("name") if isinstance(value, Mapping | Spec) else value)


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str):
        return list(dict.fromkeys(part.strip() for part in value.split(",") if part.strip()))
    return list(value) if isinstance(value, list | tuple) else [value]


def _per_gpu(option: str, given: Any, gpus: list[str]) -> dict[str, str]:
    """An option's value by GPU, from `2.5` for all, `2,3.5` in their order, or `h100=2,h200=3.5` for those named.

    A list or a table stands for the last two.
    """
    if isinstance(given, Mapping):
        given = [f"{gpu}={value}" for gpu, value in given.items()]
    text = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    flag = f"--{option.replace('_', '-')}"
    parts = [part.strip() for part in text.split(",")]
    if not all("=" in part for part in parts):
        if len(parts) not in (1, len(gpus)):
            example = f"{gpus[0]}={parts[0].rpartition('=')[2]}"
            raise InputError(f"{flag} has {len(parts)} values for {len(gpus)} GPUs. Name them, as in {example}.")
        return dict(zip(gpus, itertools.cycle(parts), strict=False))
    named = {name.strip().lower(): value.strip() for name, _, value in (part.rpartition("=") for part in parts)}
    keys = {gpu: gpu.lower() if gpu.lower() in named else Path(gpu).stem.lower() for gpu in gpus}
    if unknown_gpus := named.keys() - set(keys.values()):
        raise InputError(f"{flag}: {unknown('GPU', min(unknown_gpus), gpus)}")
    return {gpu: named[key] for gpu, key in keys.items() if key in named}
