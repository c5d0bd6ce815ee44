"""The problem that a running deployment is an answer to: from its launch files, its load, and the user's options."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from costmodel import catalog
from costmodel.errors import InputError
from costmodel.roles import MODES, PREFILL, ROLES
from moeplan.api.auditing.checkpoints import checkpoint_of
from moeplan.api.auditing.loads import Seen
from moeplan.documents import tasks
from moeplan.documents.problem import BUDGETS, LENGTHS, Problem
from moeplan.launch.reading.running import Running, RunningPool

GIVE_ONE_DEPLOYMENT = "Give the files of one deployment."


def problem_of(
    running: Running, seen: Seen, options: Mapping[str, Any], paths: Sequence[Path]
) -> tuple[Problem, list[str]]:
    """The problem, and notes on what was assumed. `paths` are the launch files.

    Its budget is the GPUs that run, unless the options give another.
    """
    pools = running.pools
    roles = {ROLES[pool.settings.phase] for pool in pools}
    if not any(roles <= set(mode_roles) for mode_roles in MODES.values()):
        raise InputError(f"the files start aggregated instances beside prefill or decode ones. {GIVE_ONE_DEPLOYMENT}")
    if "prefill_gpu" in options and len(roles) == 1:
        raise InputError("--prefill-gpu is for files that start both prefill and decode instances. Drop it.")
    from_files = _system(pools)
    notes = []
    if running.lacks_prefix_cache:
        note = "The prefix cache is off, so today no prompt counts as cached."
        knows_hits = options.keys() & {"trace", "cache_hit"}
        notes.append(note if knows_hits else f"{note} Give --cache-hit or --trace to see what it would gain.")
    for name in from_files.keys() & options.keys():
        if str(options[name]).strip().lower() != from_files[name]:
            flag = f"--{name.replace('_', '-')}"
            raise InputError(f"{flag} is {options[name]}, but the launch files say {from_files[name]}. Drop {flag}.")
    defaults, assumed = _model(pools, options, paths)
    problem = Problem(
        **defaults | from_files | _traffic(seen, options) | _budget(pools, options) | dict(options)
    ).resolved()
    if "kv_dtype" not in from_files | dict(options):
        problem = problem.replace(kv_dtype=problem.model_spec().kv_dtype or "bf16")
    drafts = max(pool.settings.draft_tokens for pool in pools)
    if drafts and seen.accept_length and not problem.acceptance:
        problem = problem.replace(acceptance=(_acceptance(seen.accept_length, drafts),))
    if drafts and not problem.model_spec().mtp_layers:
        raise InputError(f"the launch files speculate, and {problem.model_spec().name} has no MTP. Give --draft-model.")
    if not (seen.input_len or options.keys() & {"trace", *LENGTHS}):
        notes.append("Nothing gives the traffic, so it is DeepSeek's mean request. Give --metrics, or the lengths.")
    elif not (seen.output_len or options.keys() & {"trace", "output_len"}):
        notes.append(
            f"Nothing gives the answers' length, so it is {problem.output_len:,.0f} tokens. Give --output-len."
        )
    return tasks.with_a_cache_that_runs(problem), [*assumed, *notes]


def _system(pools: Sequence[RunningPool]) -> dict[str, str]:
    """What the files say of the engine and the formats."""
    values: dict[str, set[str | None]] = {
        "engine": {pool.engine for pool in pools},
        "kv_dtype": {pool.settings.kv_dtype for pool in pools},
        "expert_dtype": {pool.settings.expert_dtype for pool in pools},
    }
    for name, distinct in values.items():
        if len(distinct - {None}) > 1:
            raise InputError(
                f"the instances differ in {name}: {' and '.join(sorted(map(str, distinct)))}. {GIVE_ONE_DEPLOYMENT}"
            )
    options = {name: value for name, distinct in values.items() for value in distinct if value}
    if pools[-1].settings.combine_in_fp8:
        options["combine_dtype"] = "fp8"
    return options


def _model(
    pools: Sequence[RunningPool], options: Mapping[str, Any], paths: Sequence[Path]
) -> tuple[dict[str, Any], list[str]]:
    """The defaults that the launch files give, such as the model, and notes on them. Options may replace these."""
    prefilling = pools[0].settings
    defaults: dict[str, Any] = {"draft_model": pools[-1].draft_model, "host_cache_gib": prefilling.host_cache_gib}
    with suppress(InputError):  # a release that moeplan has no rules for gets those of the newest
        version = pools[-1].engine_version
        defaults["engine_version"] = catalog.engine(pools[-1].engine).at(version).version if version else None
    if not prefilling.prefix_cache and "trace" not in options:
        defaults["cache_hit"] = 0.0
    if "model" in options:
        return defaults, []
    checkpoints = {pool.model for pool in pools if pool.model}
    if len(checkpoints) > 1:
        raise InputError(
            f"the files name the models {' and '.join(sorted(checkpoints))}. Give --model if they are one."
        )
    names = [*checkpoints, *(pool.served_name for pool in pools if pool.served_name)]
    found = checkpoint_of(names, [path if path.is_dir() else path.parent for path in paths])
    defaults |= {"model": found.model, "expert_dtype": found.expert_dtype}
    if not found.is_guessed:
        return defaults, []
    experts = f" with {found.expert_dtype} experts" if found.expert_dtype else ""
    return defaults, [f"By its name, {names[0]} is taken to be {found.model}{experts}. If not, give --model."]


def _traffic(seen: Seen, options: Mapping[str, Any]) -> dict[str, Any]:
    if "trace" in options:
        return {}
    figures = {"input_len": seen.input_len, "output_len": seen.output_len, "cache_hit": seen.cache_hit}
    if seen.input_len and seen.cache_hit:  # a prompt's last token is always computed
        figures["cache_hit"] = min(seen.cache_hit, 1 - 1.001 / max(seen.input_len, 1.001))
    return {name: value for name, value in figures.items() if value is not None}


def _budget(pools: Sequence[RunningPool], options: Mapping[str, Any]) -> dict[str, int]:
    if "demand" in options:
        raise InputError(
            "audit asks what these GPUs can do. For a --demand, run `moeplan optimize` with its calibration."
        )
    apart = "prefill_gpu" in options
    sizes = [(pool.instances * pool.settings.gpus, apart and pool.settings.phase == PREFILL.phase) for pool in pools]
    budget = {} if options.keys() & set(BUDGETS) else {"gpus": sum(gpus for gpus, is_apart in sizes if not is_apart)}
    return budget | ({"prefill_gpus": sum(gpus for gpus, is_apart in sizes if is_apart)} if apart else {})


def _acceptance(accept_length: float, drafts: int) -> float:
    """The chance of accepting each draft at which a step yields `accept_length` tokens."""
    chances = np.linspace(0, 1, 1001)
    return round(float(np.interp(accept_length, sum(chances**n for n in range(drafts + 1)), chances)), 4)
