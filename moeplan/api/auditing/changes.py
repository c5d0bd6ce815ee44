"""What to change in a running deployment: one setting at a time, and then the best plan on its GPUs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from costmodel.deployment import Deployment
from costmodel.layout import FIELDS
from costmodel.roles import ROLES, Phase
from costmodel.specs import Workload
from costmodel.system import System
from moeplan.api.auditing.workbench import Variant, Workbench
from moeplan.api.plan import Plan
from moeplan.api.precision import RISKS, lower_precisions
from moeplan.documents import tasks
from moeplan.documents.tuning_words import fleet_text
from moeplan.launch.reading.changes import flag_changes
from moeplan.launch.reading.running import FlagChanges, RunningPool, Settings
from studies.advice import LEAST_GAIN, Advice
from studies.outlook import Promised, chances_of_first, outlooks
from studies.pools import PoolSummary

BEST_FOLDER = "best"
FOLLOWING = ("node_limited", "comm_sms")  # they follow from how the experts are spread
WHOLE_LAYOUT = (*FIELDS, "instances")


class Setting(NamedTuple):
    name: str
    fields: tuple[str, ...]  # the setting itself, and then those that may have to follow it
    system: Mapping[str, Any] = {}
    own: int = 1  # how many of the fields are the setting itself


SETTINGS = (
    Setting("attention DP", ("attention_tp", *FOLLOWING)),
    Setting("expert parallelism", ("ep", *FOLLOWING)),
    Setting("the all-to-all", ("a2a_library", "ep", *FOLLOWING), {"a2a_library": None}),
    Setting("MTP", ("draft_tokens",)),
    Setting("two-batch overlap", ("microbatches", "comm_sms")),
    Setting("expert balancing", ("balancing", "redundant_experts", "node_limited"), {"balancing": None}, own=2),
    Setting("the size of an instance", ("gpus", "instances", "ep", "attention_tp", "redundant_experts", *FOLLOWING)),
    Setting("the prefill chunk", ("tokens_per_gpu",)),
)


class AuditAdvice(Advice):
    change: str  # in a few words
    flags: FlagChanges | None  # None for another mode. Where two pools change, each flag starts with its pool's phase.
    pools: list[PoolSummary]


class Proposal(NamedTuple):
    change: str
    options: str
    note: str
    deployment: Deployment
    workload: Workload
    pools: Sequence[PoolSummary]
    tok_s: float

    @classmethod
    def of(cls, variant: Variant, change: str, options: str, note: str = "") -> "Proposal":
        delivery = variant.delivery
        return cls(change, options, note, variant.fleet.deployment, delivery.workload, variant.pools, delivery.tok_s)


def advice(bench: Workbench, best: Plan | None) -> list[AuditAdvice]:
    """The changes of one setting, best first; and last the best plan, if it beats them."""
    today_tok_s = bench.today.delivery.tok_s if bench.today else 0.0
    singles = sorted(_single_changes(bench, today_tok_s), key=lambda own: -own.tok_s)
    to_beat = max([today_tok_s, *(own.tok_s for own in singles if own.note not in RISKS.values())])
    whole = [own for own in _whole_plans(bench, best) if own.tok_s > (1 + LEAST_GAIN) * to_beat]
    proposals = [*singles, *whole]
    return [
        AuditAdvice(
            change=own.change,
            options=own.options,
            tok_s=own.tok_s,
            gain=own.tok_s / today_tok_s - 1 if today_tok_s else None,
            chance=chance,
            note=own.note or f"Run {fleet_text(own.pools)}.",
            flags=_flags(bench, own),
            pools=own.pools,
        )
        for own, chance in zip(proposals, _chances(bench, proposals), strict=True)
    ]


def _single_changes(bench: Workbench, today_tok_s: float) -> Iterator[Proposal]:
    """Any change also gets the batch limit that suits it, so it must beat that limit alone."""
    phases = list(bench.pools)
    refitted = {}
    for phase in phases:
        variant = bench.best_with({phase: ()})
        refitted[phase] = max(variant.delivery.tok_s if variant else 0.0, today_tok_s)
        if variant and refitted[phase] > (1 + LEAST_GAIN) * today_tok_s:
            field = ROLES[phase].batch_field
            name = "the batch limit" if ROLES[phase].decodes else "the prefill chunk"
            yield Proposal.of(variant, _titled(name, phase, phases), _pins(variant, {phase: [field]}))
        for setting in SETTINGS:
            variant = bench.best_with({phase: setting.fields}, **setting.system) if _applies(setting, phase) else None
            is_better = variant and variant.delivery.tok_s > (1 + LEAST_GAIN) * refitted[phase]
            if variant and is_better and _has_changed(bench, variant, setting, phase):
                fields = [name for name in setting.fields if name not in (*FOLLOWING, *setting.system)]
                yield Proposal.of(variant, _titled(setting.name, phase, phases), _pins(variant, {phase: fields}))

    both = bench.best_with(dict.fromkeys(phases, ()))
    to_beat = (1 + LEAST_GAIN) * max(both.delivery.tok_s if both else 0.0, today_tok_s)
    ratio = dict.fromkeys(phases, ("instances",))
    if len(phases) > 1 and (variant := bench.best_with(ratio)) and variant.delivery.tok_s > to_beat:
        yield Proposal.of(variant, "the ratio of prefill to decode", _pins(variant, ratio))
    for name, dtype in lower_precisions(bench.problem).items():
        if (
            variant := bench.best_with(dict.fromkeys(phases, ()), **{name: dtype})
        ) and variant.delivery.tok_s > to_beat:
            change = f"{dtype.upper()} {'KV cache' if name == 'kv_dtype' else 'experts'}"
            yield Proposal.of(variant, change, f"--{name.replace('_', '-')} {dtype}", RISKS[name])


def _applies(setting: Setting, phase: Phase) -> bool:
    role, declared = ROLES[phase], FIELDS.get(setting.fields[0])
    return declared is None or (role in declared.roles and setting.fields[0] != role.batch_field)


def _has_changed(bench: Workbench, variant: Variant, setting: Setting, phase: Phase) -> bool:
    """The setting itself, and not only a field that was freed with it."""
    before, after = (next(p for p in own.pools if p.phase == phase) for own in (bench.full or variant, variant))
    return any(getattr(before, name) != getattr(after, name) for name in setting.fields[: setting.own])


def _titled(name: str, phase: Phase, phases: Sequence[Phase]) -> str:
    return f"{name} in {phase}" if len(phases) > 1 and phase not in name else name


def _pins(variant: Variant, fields: Mapping[Phase, Sequence[str]]) -> str:
    named = ((pool, name) for pool in variant.pools for name in fields.get(pool.phase, ()))
    return " ".join(f"--pin {pool.phase}.{name}={getattr(pool, name):g}" for pool, name in named)


def _whole_plans(bench: Workbench, best: Plan | None) -> Iterator[Proposal]:
    """Of a deployment that has only one of its two phases, the best layout for that phase."""
    if best:
        deployment = best.deployment(tasks.systems(best.problem, best.workload))
        note = f"Run {fleet_text(best.pools)}. Its plan is in {BEST_FOLDER}/, for `moeplan export` or `tune`."
        change = f"the best plan on {best.gpus.budget:,} GPUs"
        options = f"--config {BEST_FOLDER}/plan.json"
        yield Proposal(change, options, note, deployment, best.workload, best.pools, best.tok_s)
    elif variant := bench.best_with(dict.fromkeys(bench.pools, WHOLE_LAYOUT), a2a_library=None, balancing=None):
        sizes = dict.fromkeys(bench.pools, ("gpus", "ep", "attention_tp"))
        yield Proposal.of(variant, "the best layout on the same GPUs", _pins(variant, sizes))


def _chances(bench: Workbench, proposals: Sequence[Proposal]) -> list[float | None]:
    if not (today := bench.today):
        return [None] * len(proposals)
    compared = [Proposal.of(today, "", ""), *proposals]
    each = outlooks([Promised(own.deployment, own.workload, bench.task.slo) for own in compared])
    _, *todays_chances = chances_of_first(each, [own.tok_s for own in compared])
    return [round(1 - chance, 2) for chance in todays_chances]


def _flags(bench: Workbench, proposal: Proposal) -> FlagChanges | None:
    if [pool.phase for pool in proposal.pools] != list(bench.pools):
        return None
    today = {pool.phase: pool for pool in (bench.today.pools if bench.today else ())}
    by_phase = {}
    for pool, run in zip(proposal.pools, proposal.deployment.pools, strict=True):
        running, old_system = bench.pools[pool.phase], bench.task.systems[pool.phase]
        wanted = _wanted(running, old_system, today.get(pool.phase), pool, run.system)
        if pool.role.sends_cache and len(proposal.pools) > 1:  # it fills the drafts' cache for decode
            drafts = proposal.pools[-1].draft_tokens
            has_changed = drafts != bench.pools[proposal.pools[-1].phase].settings.draft_tokens
            wanted = wanted.replace(draft_tokens=drafts) if has_changed else wanted
        if wanted != running.settings:
            by_phase[pool.phase] = flag_changes(running, wanted, run.system.gpu, experts=run.system.model.experts)
    lists = {
        name: [
            f"{phase}: " * (len(by_phase) > 1) + flag for phase, own in by_phase.items() for flag in getattr(own, name)
        ]
        for name in FlagChanges.model_fields
    }
    return FlagChanges(**lists)


def _wanted(
    running: RunningPool, was: System, before: PoolSummary | None, pool: PoolSummary, system: System
) -> Settings:
    """What stays as it is predicted to run today keeps its flags, or its lack of them."""
    names = [name for name, declared in FIELDS.items() if pool.role in declared.roles and name in Settings.model_fields]
    new = {name: getattr(pool, name) for name in (*names, "a2a_library")}
    changes = {name: value for name, value in new.items() if before is None or value != getattr(before, name)}
    if changes:  # a batch that nothing limited would now grow past the SLO
        changes[pool.role.batch_field] = new[pool.role.batch_field]
    changes |= {name: getattr(system, name) for name in RISKS if getattr(system, name) != getattr(was, name)}
    if pool.ep > 1 and pool.balancing != "none" and was.balancing == "none":
        changes["balancer"] = True
    return running.settings.replace(**changes)
