"""Chooses the deployment's targets among all that were read, and gives each its role."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

from costmodel.errors import InputError
from costmodel.roles import AGGREGATED, DECODE, ROLES, Phase
from moeplan.files.metrics.sources import parse_role
from moeplan.files.metrics.targets import Target, listed

Selector = Mapping[str, str]  # a regular expression for each label
Selectors = Mapping[Phase | None, Selector]  # the selector under None holds for every role

_ENGINE_LABEL = "engine_type"
_NAME = "name"
_ROLE_LABELS = (
    *("role", "llm_d_ai_role", "worker_type", "component", "dynamo_component", "container", "app", "job", "service"),
    *("pod", "pod_name", "kubernetes_pod_name", "instance", "worker_addr"),
)
_ROLE_WORDS: dict[Phase, str] = {
    "prefill": r"prefill|(?<![a-z])(ctx|context)(?![a-z])",
    "decode": r"decode|^(gen|generation)([-_]?(\d|server|worker).*|\.\w+)?$",
}
_DYNAMO_DECODERS = ("backend", "tensorrt_llm")
_GIVE_ROLES = (
    "Give --metrics prefill=SOURCE and decode=SOURCE; "
    "for Prometheus, --metrics-label prefill:NAME=VALUE and decode:NAME=VALUE."
)


def parse_labels(texts: Sequence[str]) -> Selectors:
    """Parses `--metrics-label`. `*` stands for any text, and a label that is given twice may have either value."""
    selectors: dict[Phase | None, dict[str, str]] = {}
    for text in texts:
        match = re.fullmatch(r"(?:(\w+):)?([A-Za-z_][\w./-]*)=(.+)", text.strip(), re.ASCII)
        if not match:
            raise InputError(f"--metrics-label {text!r} cannot be read. Write [ROLE:]NAME=VALUE, as in prefill:job=p.")
        selector = selectors.setdefault(parse_role(match[1]) if match[1] else None, {})
        name = re.sub(r"\W", "_", match[2])  # as Prometheus writes a Kubernetes label
        pattern = ".*".join(map(re.escape, match[3].strip("\"'").split("*")))
        selector[name] = f"{selector[name]}|{pattern}" if name in selector else pattern
    return selectors


def _matches(target: Target, selector: Selector) -> bool:
    return all(re.fullmatch(pattern, target.labels.get(name, "")) for name, pattern in selector.items())


def with_labels(targets: Sequence[Target], selector: Selector) -> list[Target]:
    if matching := [target for target in targets if _matches(target, selector)]:
        return matching
    raise InputError(f"no metrics have that value of {listed(selector)}. Check --metrics-label.")


def of_one_model(targets: Sequence[Target], served_names: Sequence[str], notes: list[str]) -> list[Target]:
    """The targets that serve the deployment's model. A frontend may know it by another name than its workers do."""
    workers = [target for target in targets if target.dialect.engine]
    frontends = [target for target in targets if not target.dialect.engine]
    chosen_workers = _named(workers, served_names)
    chosen_frontends = _named(frontends, [*served_names, *(target.model for target in chosen_workers)])
    if not chosen_workers and len(_models(workers)) == 1 and not (chosen_frontends and len(_models(frontends)) > 1):
        chosen_workers = workers
        chosen_frontends = chosen_frontends or _named(frontends, _models(workers))
    if not chosen_frontends and len(_models(frontends)) == 1 and chosen_workers == workers:
        chosen_frontends = frontends
    chosen = chosen_workers + chosen_frontends
    if not chosen:
        label = (workers or frontends)[0].dialect.model_label
        raise InputError(
            f"the metrics are of several models: {listed(_models(targets), 20)}. "
            f"Choose one with --metrics-label {label}=NAME."
        )
    if served_names and not _named(chosen, served_names):
        notes.append(f"The metrics are of {listed(_models(chosen))}; the launch files serve {listed(served_names)}.")
    if others := _models([target for target in targets if target not in chosen]):
        notes.append(f"The metrics of other models were left out: {listed(others)}.")
    engines = sorted({str(target.dialect.engine) for target in chosen_workers})
    if len(engines) > 1:
        raise InputError(f"the metrics are of {listed(engines)}. Give one deployment's, or use --metrics-label.")
    return chosen


def _models(targets: Sequence[Target]) -> list[str]:
    return sorted({target.model or "unnamed" for target in targets})


def _named(targets: Sequence[Target], names: Sequence[str]) -> list[Target]:
    """The targets whose model has one of these names.

    If none has, a name's last part is matched in any letter case, provided that only one model has that part.
    """
    if exact := [target for target in targets if target.model in names]:
        return exact
    endings = {PurePath(name).name.lower() for name in names}
    near = [target for target in targets if PurePath(target.model).name.lower() in endings]
    return near if len(_models(near)) == 1 else []


def with_roles(
    targets: Sequence[Target], phases: Sequence[Phase], selectors: Selectors, notes: list[str]
) -> list[Target]:
    """The targets that are kept, each with its role. Frontends have no role."""
    frontends = [replace(target, role=None) for target in targets if not target.dialect.engine]
    workers = [target for target in targets if target.dialect.engine]
    for role, selector in selectors.items():
        if role:
            with_labels(workers, selector)
    # A label that tells both roles is believed before one that all targets share, such as job="decode-test".
    labels = sorted(
        [*_ROLE_LABELS, _NAME], key=lambda label: len({_hint(worker, label) for worker in workers} - {None}) < 2
    )
    is_aggregated = AGGREGATED.phase in phases
    kept, without_role, left_out = [], [], []
    guessed = defaultdict(list)
    for target in workers:
        role = _stated_role(target, selectors)
        is_chosen = role is not None
        role = role or _hint(target, _ENGINE_LABEL)
        label = next((label for label in labels if _hint(target, label)), None)
        if not role and label and not (is_aggregated and _hint(target, label) == DECODE.phase):  # as llm-d calls them
            role = _hint(target, label)
            guessed[role, label].append(target.name)
        elif not role and not is_aggregated and target.labels.get("dynamo_component") in _DYNAMO_DECODERS:
            role = DECODE.phase
            guessed[role, "dynamo_component"].append(target.name)
        role = role or (phases[0] if len(phases) == 1 else None)
        has_selector = role in selectors if role else all(phase in selectors for phase in phases)
        if has_selector and not is_chosen:
            left_out.append(target.name)
        elif role is None:
            without_role.append(target)
        elif len(phases) == 1 and ROLES[role].disaggregated == is_aggregated:
            raise InputError(
                f"{target.name} is {role}, but the launch files run only {phases[0]} instances. "
                "Give the files and the metrics of one deployment, or narrow the metrics with --metrics-label."
            )
        else:
            kept.append(replace(target, role=role))
    if without_role:
        known = listed((f"{name}={value}" for name, value in sorted(without_role[0].labels.items())), 12)
        raise InputError(
            f"nothing says whether {listed(target.name for target in without_role)} is prefill or decode, and both "
            f"count each request. {_GIVE_ROLES} The first has the labels {known or 'none'}."
        )
    for (role, label), names in guessed.items():
        if names := [name for name in names if name not in left_out]:
            notes.append(f"Taken as {role}, by the {_NAME if label == _NAME else f'label {label}'}: {listed(names)}.")
    if left_out:
        notes.append(f"Left out by --metrics-label: {listed(left_out)}.")
    return kept + frontends


def _stated_role(target: Target, selectors: Selectors) -> Phase | None:
    roles = {role for role, selector in selectors.items() if role and _matches(target, selector)}
    roles |= {target.role} if target.role else set()
    if len(roles) > 1:
        raise InputError(f"{target.name} is given both roles. Use labels that tell prefill from decode.")
    role = next(iter(roles), None)
    engine_role = _hint(target, _ENGINE_LABEL)
    if role and engine_role and role != engine_role:
        raise InputError(f"{target.name} is given as {role}, but its engine_type is {engine_role}. Correct the role.")
    return role


def _hint(target: Target, label: str) -> Phase | None:
    text = PurePath(target.name).name if label == _NAME else target.labels.get(label, "")
    roles = [role for role, words in _ROLE_WORDS.items() if re.search(words, text, re.IGNORECASE)]
    return roles[0] if len(roles) == 1 else None
