"""The context limit that the engines are given."""

from moeplan.documents.plan import PlanDocument
from moeplan.launch.service import Service, round_up

CONTEXT_SLACK = 1.05  # for chat templates and draft tokens


def context_limit(plan: PlanDocument, services: list[Service]) -> int:
    if plan.problem.max_context:
        return plan.problem.max_context
    longest, most = plan.workload.longest, services[0].system.model.max_context
    wanted = round_up(longest * CONTEXT_SLACK, 256)
    return min(wanted, most) if most and longest <= most else wanted
