"""Reads a deployment's traffic and speed from `--metrics` or `--prometheus`."""

from collections.abc import Iterator, Mapping, Sequence

from costmodel.errors import InputError
from costmodel.roles import ROLES, Phase
from moeplan.files.metrics.choice import of_one_model, parse_labels, with_labels, with_roles
from moeplan.files.metrics.engines import Figure
from moeplan.files.metrics.histories import targets_of
from moeplan.files.metrics.observed import Observed
from moeplan.files.metrics.pool import Pool
from moeplan.files.metrics.prometheus import parse_window_s, read_prometheus
from moeplan.files.metrics.sources import read_sources
from moeplan.files.metrics.targets import Target, listed, total
from moeplan.files.metrics.window import over_window

FEW_REQUESTS = 100  # a count of so many is uncertain by a tenth
Pools = Mapping[Phase | None, Pool]  # the pool under None is the frontends


def observe(
    sources: Sequence[str],
    prometheus: str | None,
    window: str,
    phases: Sequence[Phase],
    served_names: Sequence[str] = (),
    labels: Sequence[str] = (),
) -> Observed:
    """`sources` and `labels` are the texts of `--metrics` and `--metrics-label`. The launch files run `phases`."""
    if sources and prometheus:
        raise InputError("--metrics and --prometheus would count the same requests twice. Give one of them.")
    if not sources and not prometheus:
        return Observed()
    notes: list[str] = []
    selectors = parse_labels(labels)
    if prometheus:
        targets = read_prometheus(prometheus, window, selectors.get(None, {}))
    else:
        targets = with_labels(targets_of(read_sources(sources, notes), notes), selectors.get(None, {}))
    targets = with_roles(of_one_model(targets, served_names, notes), phases, selectors, notes)
    if prometheus:
        targets = over_window(targets, notes)
    _check_roles(targets, notes)
    roles = dict.fromkeys(target.role for target in targets)
    pools = {
        role: Pool([target for target in targets if target.role == role], may_use_totals=not prometheus)
        for role in roles
    }
    observed = _observed(pools, phases)
    if prometheus and observed.window_s and observed.window_s < parse_window_s(window) / 2:
        notes.append(f"Prometheus has scrapes for only {observed.window_s:,.0f} s of the last {window}.")
    for role, pool in pools.items():
        notes += _pool_notes(pool, role or "the frontend")
    return observed.model_copy(update={"notes": [*notes, *_traffic_notes(observed, pools, phases)]})


def _observed(pools: Pools, phases: Sequence[Phase]) -> Observed:
    """Both pools count each request. Decode knows its output and speed, and prefill its hits."""
    workers = {role: pool for role, pool in pools.items() if role}
    frontend = [pool for role, pool in pools.items() if not role]
    decoding = [pool for role, pool in workers.items() if ROLES[role].decodes]
    prefilling = [pool for role, pool in workers.items() if ROLES[role].prefills]
    by_trust = decoding + frontend + prefilling
    main = next((pool for pool in by_trust if pool.requests), by_trust[0])
    input_len = _first("input_len", by_trust)
    cache_hit = _first("cache_hit", prefilling)
    if cache_hit is None:
        cache_hit = _first("cache_hit", frontend) or None  # its count stays 0 unless the workers report theirs
    if (cache_hit or 0) > 1.02 or (input_len or 1) < 1:
        raise InputError("the metrics count more hits or requests than prompt tokens. Give whole, unedited scrapes.")
    ttft_s = _first("ttft_s", frontend) or _ttft_s(workers, phases)
    tpot_s = _first("tpot_s", decoding + frontend)
    return Observed(
        engine=next((pool.dialect.engine for pool in workers.values()), None),
        models=sorted({target.model for pool in pools.values() for target in pool.targets} - {"", "undefined"}),
        window_s=None if main.since_start else _span_s(main.targets),
        requests=main.requests,
        input_len=input_len,
        output_len=_first("output_len", decoding + frontend),
        cache_hit=None if cache_hit is None else min(1, cache_hit),
        accept_length=decoding[0].accept_length() if decoding else None,
        ttft_ms=None if ttft_s is None else 1000 * ttft_s,
        tpot_ms=None if tpot_s is None else 1000 * tpot_s,
        pools={phase: workers[phase].load() for phase in phases if phase in workers},
        whole_requests_per_s=frontend[0].requests_per_s() if frontend else None,
        whole_running=frontend[0].in_progress(frontend[0].dialect.running) if frontend else None,
    )


def _first(name: Figure, pools: Sequence[Pool]) -> float | None:
    return next((value for pool in pools if (value := pool.figure(name)) is not None), None)


def _ttft_s(workers: Mapping[Phase, Pool], phases: Sequence[Phase]) -> float | None:
    if any(pool.dialect.decode_ttft_is_whole for pool in workers.values()):
        return _first("ttft_s", [pool for role, pool in workers.items() if ROLES[role].decodes])
    parts = [workers[phase].figure("ttft_s") if phase in workers else None for phase in {*phases, *workers}]
    return None if None in parts else sum(part for part in parts if part)


def _span_s(targets: Sequence[Target]) -> float | None:
    """The longest time that one target's scrapes cover, or the time that all cover where targets took turns."""
    longest_s = max((target.span_s or 0) / target.presence for target in targets)
    times = [scrape.time_s for target in targets for scrape in target.scrapes if scrape.time_s is not None]
    return min(longest_s, max(times) - min(times)) if longest_s else None


def _check_roles(targets: Sequence[Target], notes: list[str]) -> None:
    """Checks the roles against the output lengths, since a prefill instance answers each request with one token."""
    lengths = {}
    for target in targets:
        totals = target.scrapes[-1].values
        requests = total(totals, target.dialect.requests)
        if target.role and requests >= FEW_REQUESTS:
            lengths[target] = total(totals, "generation_tokens_total") / requests
    if max(lengths.values(), default=0) < 2:
        return
    for target, length in lengths.items():
        if target.role and ROLES[target.role].decodes and 0 < length < 1.01:
            mismatch = f"{target.name} is taken as {target.role}, but answers with one token, as prefill does."
            if ROLES[target.role].disaggregated:
                raise InputError(f"{mismatch} Correct the roles in --metrics or --metrics-label.")
            notes.append(f"{mismatch} If it is prefill, its requests are counted twice.")


def _pool_notes(pool: Pool, name: str) -> Iterator[str]:
    if restarted := [target for target in pool.targets if target.gain.restarts]:
        names = listed(target.name for target in restarted)
        balanced = " If the URL leads to several instances, give each one's own." if restarted[0].live else ""
        yield f"A restart of {names}: counts go on from 0, and the rate leaves that time out.{balanced}"
    is_repeated = any(len(target.scrapes) > 1 for target in pool.targets)
    if pool.since_start and pool.requests:
        why = "too few requests ended between the scrapes" if is_repeated else "one scrape gives no rate"
        yield f"The means of {name} are since its start; {why}."
    if is_repeated and not pool.timed and not pool.since_start and not restarted and pool.requests:
        yield f"The scrapes of {name} have no times, so there is no rate. Name them NAME-$(date +%s).prom."
    untimed = [target.name for target in pool.servers if target not in pool.timed]
    if pool.timed and untimed:
        yield f"There is no rate for {listed(untimed)}, so the mean rate of the others stands in."
    count = sum(target.gain.timed_requests for target in pool.timed)
    if pool.timed and pool.requests and count < FEW_REQUESTS:
        yield f"The rate of {name} rests on only {count:,.0f} requests. Scrapes further apart give a better one."
    if pool.dialect.load_of_one_rank and pool.load().running is not None:
        taken = "the other ranks are taken to be alike" if pool.load().ranks else "with attention DP there are more"
        yield f"The engine reports the running and queued requests of {name} for rank 0 only; {taken}."


def _traffic_notes(observed: Observed, pools: Pools, phases: Sequence[Phase]) -> Iterator[str]:
    if not observed.requests and observed.input_len is None:
        yield (
            "The metrics show no finished request, so they give no lengths or latencies. "
            "Read them under load, and from the first node of an instance."
        )
        return
    if pools.keys() != {None}:
        for phase in phases:
            if phase not in pools:
                yield f"There are no metrics of {phase}. Give them too, for its load and what only it measures."
    is_added = not any(pool.dialect.decode_ttft_is_whole for pool in pools.values())
    if is_added and observed.ttft_ms and None not in pools and len(pools) > 1:
        yield "TTFT is prefill's plus decode's, since the router asks them in turn."
