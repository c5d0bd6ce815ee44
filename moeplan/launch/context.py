"""The context limit that the engines are given."""

from costmodel.context import max_context
from moeplan.documents.plan import PlanDocument
from moeplan.launch.service import Service


def longest_request(plan: PlanDocument, services: list[Service]) -> int:
    """A plan that was stored without one takes what its pools hold."""
    systems = {service.pool.phase: service.system for service in services}
    as_launched = plan.replace(pools=[service.pool for service in services])
    return plan.max_context or max_context(as_launched.deployment(systems), plan.workload)


def context_limit(plan: PlanDocument, services: list[Service]) -> int:
    return longest_request(plan, services) + services[0].system.engine.unusable_context(services[0].drafts)
