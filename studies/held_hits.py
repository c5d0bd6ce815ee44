"""Whether a fleet has room for the cache hits that it counts on.

Most have, so a search first takes the hits as given, which is much quicker. Only if its answer lacks the room is it
repeated for `Traffic.answered_at` that answer's TPOT. Each layout then has the hits that it can hold.
"""

from collections.abc import Iterable
from dataclasses import replace

from costmodel.arrays import one
from costmodel.delivery import Delivery, predict
from costmodel.deployment import Deployment
from costmodel.roles import PREFILL
from costmodel.traffic import Traffic
from optimizer.goal import Goal
from optimizer.search import Search
from optimizer.task import Task
from studies.prefix_cache import capacity_tokens
from studies.rivals import Rivals
from studies.shortlist import Outcome

ENOUGH = 0.98  # of the capacity that is needed
MOST_SEARCHES = 4  # a third is needed only if the second finds slower answers, which keep their prefixes longer


def lacks_room(deployment: Deployment, delivery: Delivery, rate: float, traffic: Traffic) -> bool:
    """With all the requests that this rate keeps running. A trace's hits always follow from the capacity."""
    curve = traffic.answered_at(delivery.tpot_s).hit_curve
    if traffic.trace or not curve or not deployment.pools[0].role.prefills:
        return False
    needed = one(curve.tokens_for(delivery.workload.cache_hit, rate))
    return capacity_tokens(deployment, delivery.workload) < ENOUGH * needed


def tpot_without_room(outcomes: Iterable[Outcome], task: Task, lost_nodes: int) -> float | None:
    """The slowest TPOT of the fleets that lack the room, with or without the nodes that they must survive."""

    def is_short(outcome: Outcome) -> bool:
        deployment, delivery = outcome.verdict.fleet.deployment, outcome.delivery
        rate = outcome.verdict.rate if task.promise.share else delivery.requests_per_s
        if lacks_room(deployment, delivery, rate, task.traffic):
            return True
        if task.traffic.hit_curve or not outcome.surviving_tok_s:  # with a curve, the survivors have their own hits
            return False
        rate = min(rate, outcome.surviving_tok_s / delivery.workload.output_len)
        return lacks_room(deployment.without(lost_nodes), delivery, rate, task.traffic)

    return max((outcome.delivery.tpot_s for outcome in outcomes if is_short(outcome)), default=None)


def with_held_hits(deployment: Deployment, delivery: Delivery, task: Task) -> Delivery | None:
    """The delivery at full load, with fewer hits if it lacks the room for all. None if it then misses the TTFT."""
    traffic = task.traffic
    if traffic.requests_differ or not lacks_room(deployment, delivery, delivery.requests_per_s, traffic):
        return delivery
    colder = predict(deployment, traffic.answered_at(delivery.tpot_s))
    return colder if colder.ttft_s <= task.slo.ttft_s else None


def within_ttft(outcome: Outcome, task: Task, lost_nodes: int) -> Outcome:
    """A fleet that could take more, but would then lose hits and miss the TTFT, promises the rate that keeps it."""
    traffic, fleet = task.traffic, outcome.verdict.fleet
    if traffic.trace or not traffic.hit_curve or task.promise.share or outcome.delivery.ttft_s <= task.slo.ttft_s:
        return outcome
    rate = min(fleet.rate(), outcome.delivery.requests_per_s)
    delivery = replace(predict(fleet.deployment, traffic.at(rate)), requests_per_s=rate)
    surviving_tok_s = outcome.surviving_tok_s
    if surviving_tok_s:
        surviving_tok_s = min(surviving_tok_s, fleet.rate(lost_nodes) * traffic.workload.output_len)
    node_loss = outcome.node_loss.replace(tok_s=outcome.node_loss.share * delivery.tok_s)
    return outcome._replace(delivery=delivery, surviving_tok_s=surviving_tok_s, node_loss=node_loss)


def tpot_with_a_free_chunk(search: Search, goal: Goal) -> float | None:
    """Of a search that found nothing: the TPOT without its pinned prefill chunk, if that fleet lacks the room.

    With fewer hits a chunk holds fewer prompts, so one that does not fit with all the hits may fit with those.
    """
    task = search.task
    pins = dict(task.pins.get(PREFILL.phase, {}))
    if task.traffic.hit_curve or not pins.pop(PREFILL.batch_field, None):
        return None
    freed = Search.start(replace(task, pins={**task.pins, PREFILL.phase: pins}), search.seed).at_full_load()
    best = Rivals(freed, goal, None).best(lambda _: True)
    if best and lacks_room(best.fleet.deployment, best.delivery, best.delivery.requests_per_s, task.traffic):
        return best.delivery.tpot_s
    return None
