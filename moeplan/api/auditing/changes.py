"""What to change in a running deployment, with each gain, how sure it is, and the flags."""

from collections.abc import Sequence

from costmodel.layout import FIELDS
from costmodel.roles import Phase
from costmodel.system import System
from moeplan.api.auditing import proposals
from moeplan.api.auditing.proposals import Proposal
from moeplan.api.auditing.workbench import Workbench
from moeplan.api.plan import Plan
from moeplan.api.precision import RISKS
from moeplan.documents.tuning_words import fleet_text
from moeplan.launch.reading.changes import flag_changes
from moeplan.launch.reading.running import FlagChanges, Settings
from studies.advice import LEAST_GAIN, Advice
from studies.outlook import Promised, chances_of_first, outlooks
from studies.pools import PoolSummary


class AuditAdvice(Advice):
    change: str  # in a few words
    pools: list[PoolSummary]
    flags: FlagChanges | None  # None for another mode
    flags_of: Phase | None  # the pool that the flags are for. Where two change, each flag starts with its pool.


def advice(bench: Workbench, with_cache: Workbench | None, best: Plan | None, has_slo: bool) -> list[AuditAdvice]:
    """The changes of one setting, best first; and last the best plan, if it beats those that cost nothing.

    `with_cache` is the same deployment with its prefix cache turned on, if that is off today.
    """
    today_tok_s = bench.today.delivery.tok_s if bench.today else 0.0
    found = list(proposals.single_changes(bench))
    if with_cache:
        found += proposals.prefix_caching(bench, with_cache)
    if not has_slo:
        found += proposals.at_a_usual_speed(bench)
    distinct = {(proposal.price, *proposal.pools): proposal for proposal in reversed(found)}
    singles = sorted(distinct.values(), key=lambda proposal: -proposal.tok_s)
    to_beat = (1 + LEAST_GAIN) * max([today_tok_s, *(proposal.tok_s for proposal in singles if not proposal.price)])
    listed = [*singles, *(proposal for proposal in proposals.whole_plans(bench, best) if proposal.tok_s > to_beat)]

    result = []
    for proposal, chance in zip(listed, _chances(bench, listed), strict=True):
        by_phase = _flags_by_phase(bench, proposal)
        entry = AuditAdvice(
            change=proposal.change,
            options=proposal.options,
            tok_s=proposal.tok_s,
            gain=proposal.tok_s / today_tok_s - 1 if today_tok_s else None,
            chance=chance,
            note=_note(bench, proposal, today_tok_s),
            pools=proposal.pools,
            flags=None if by_phase is None else _together(by_phase),
            flags_of=next(iter(by_phase)) if by_phase and len(by_phase) == 1 else None,
        )
        result.append(entry)
    return result


def _note(bench: Workbench, proposal: Proposal, today_tok_s: float) -> str:
    sentences = [f"Run {fleet_text(proposal.pools)}."]
    for pool in proposal.pools:
        running = bench.pools.get(pool.phase)
        if running and pool.instances != running.instances:
            sentences.append(f"The {pool.phase} instances go from {running.instances:,} to {pool.instances:,}.")
    alone = proposal.batch_alone_tok_s
    if today_tok_s and alone > (1 + LEAST_GAIN) * today_tok_s:
        rest = proposal.tok_s / alone - 1
        sentences.append(
            f"A new batch limit alone gives {alone / today_tok_s - 1:+.0%}, and this is {rest:.0%} faster than that."
        )
    return " ".join([*sentences, proposal.price]).strip()


def _chances(bench: Workbench, listed: Sequence[Proposal]) -> list[float | None]:
    """The chance that each proposal beats today's deployment.

    It is None for one that changes the SLO, and for all if nothing keeps the SLO today.
    """
    if not bench.today:
        return [None] * len(listed)
    compared = [Proposal.of(bench.today, "", ""), *listed]
    compared_outlooks = outlooks(
        [Promised(proposal.deployment, proposal.workload, bench.task.slo) for proposal in compared]
    )
    _, *chances_of_today = chances_of_first(compared_outlooks, [proposal.tok_s for proposal in compared])
    return [
        None if "--slo" in proposal.options else round(1 - chance, 2)
        for proposal, chance in zip(listed, chances_of_today, strict=True)
    ]


def _flags_by_phase(bench: Workbench, proposal: Proposal) -> dict[Phase, FlagChanges] | None:
    """The flag changes of each pool whose launch line changes. None if the proposal has another mode."""
    if [pool.phase for pool in proposal.pools] != list(bench.pools):
        return None
    by_phase = {}
    for pool, instance in zip(proposal.pools, proposal.deployment.pools, strict=True):
        running = bench.pools[pool.phase]
        system = instance.system
        wanted = _wanted(bench, proposal, pool, system)
        if wanted != running.settings:
            by_phase[pool.phase] = flag_changes(running, wanted, system.gpu, experts=system.model.experts)
    return by_phase


def _together(by_phase: dict[Phase, FlagChanges]) -> FlagChanges:
    if len(by_phase) == 1:
        return next(iter(by_phase.values()))
    named = {
        name: [f"{phase}: {text}" for phase, flags in by_phase.items() for text in getattr(flags, name)]
        for name in ("add", "change", "remove")
    }
    shared = {
        name: [text for flags in by_phase.values() for text in getattr(flags, name)] for name in ("unmet", "notes")
    }
    return FlagChanges(**named, **{name: list(dict.fromkeys(texts)) for name, texts in shared.items()})


def _wanted(bench: Workbench, proposal: Proposal, pool: PoolSummary, system: System) -> Settings:
    """The pool's settings under the proposal. What stays as it runs today keeps its flags, or its lack of them."""
    settings = bench.pools[pool.phase].settings
    running_system = bench.task.systems[pool.phase]
    todays_pools = bench.today.pools if bench.today else []
    before = next((running for running in todays_pools if running.phase == pool.phase), None)
    names = [name for name, declared in FIELDS.items() if pool.role in declared.roles and name in Settings.model_fields]
    new = {name: getattr(pool, name) for name in (*names, "a2a_library")}
    changes = {name: value for name, value in new.items() if before is None or value != getattr(before, name)}
    if changes:  # a batch that nothing limited would now grow past the SLO
        changes[pool.role.batch_field] = new[pool.role.batch_field]
    changes |= {name: getattr(system, name) for name in RISKS if getattr(system, name) != getattr(running_system, name)}
    if pool.ep > 1 and pool.balancing != "none" and running_system.balancing == "none":
        changes["balancer"] = True
    if pool.role.prefills and proposal.workload.cache_hit:
        changes["prefix_cache"] = True
    decoding = proposal.pools[-1]
    if pool is not decoding and decoding.draft_tokens != bench.pools[decoding.phase].settings.draft_tokens:
        changes["draft_tokens"] = decoding.draft_tokens  # prefill fills the drafts' cache
    return settings.replace(**changes)
