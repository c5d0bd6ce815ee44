"""launch/README.md: how to start the plan, and what runs where."""

import re
from collections.abc import Sequence
from typing import Any

from moeplan.documents.wording import headline, pool_text
from moeplan.launch.engines.launcher import Launcher
from moeplan.launch.notes import one_line
from moeplan.launch.render.templating import environment
from moeplan.launch.service import ROUTER_PORT, SERVER_PORT, Service

# What Markdown reads as markup: anywhere in a line, at the edge of a word, and as a list marker at the start.
MARKUP = re.compile(r"[\\`*\[\]<>&|~#$]|(?<![^\W_])_|_(?![^\W_])|^[-+]")


def readme(launcher: Launcher, notes: Sequence[str], template: str, **values: Any) -> str:
    deployment = launcher.deployment
    rows = [
        (instance, service, number)
        for service in deployment.services
        for number, instance in enumerate(service.instances)
    ]
    templates = environment(_escape)
    templates.filters.update(experts_text=experts_text, pool_text=pool_text, span=_span, number="{:,.0f}".format)
    templates.filters.update(percent="{:.0%}".format, rate=_rate)
    return templates.get_template(template).render(
        values,
        launcher=launcher,
        deployment=deployment,
        headline=headline(deployment.plan),
        notes=notes,
        rows=sorted(rows, key=lambda row: row[0]),
        srun=any(service.nodes > 1 and launcher.leaders[service.name].mpi_wrapper for service in deployment.services),
        gpus={service.system.gpu.name: service.system.gpu for service in deployment.services},
        used_nodes={node for instance in deployment.instances for node in instance.nodes},
        client=launcher.client(),
        router_port=ROUTER_PORT.base,
        server_port=SERVER_PORT.base,
    )


def experts_text(service: Service) -> str:
    if service.placement:
        return "fixed placement, balancer off"
    if service.balanced_online:
        return "online balancer"
    return "checkpoint order" if service.pool.ep > 1 else "no expert parallelism"


def _escape(value: object) -> str:
    text = MARKUP.sub(r"\\\g<0>", one_line(str(value)).strip())
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", text)  # or it would start a numbered list


def _rate(requests_per_s: float) -> str:
    return f"{requests_per_s:.3g}" if requests_per_s < 100 else f"{requests_per_s:,.0f}"


def _span(numbers: Sequence[int]) -> str:
    """`3–5` for consecutive numbers, otherwise `3, 5`."""
    if len(numbers) > 1 and list(numbers) == list(range(numbers[0], numbers[-1] + 1)):
        return f"{numbers[0]}–{numbers[-1]}"
    return ", ".join(map(str, numbers))
