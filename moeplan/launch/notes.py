"""What to know before launching: what is missing, and where the engine may not run the plan as it was made."""

from collections.abc import Iterator

from moeplan.launch.chat_formats import UNKNOWN
from moeplan.launch.deployment import ExportedDeployment
from moeplan.launch.engines.launcher import Launcher
from moeplan.launch.service import Service


def notes(launcher: Launcher) -> list[str]:
    """The notes, one line each. A note that applies to several pools is given once."""
    deployment = launcher.deployment
    pools: dict[str, list[str]] = {}
    for service in deployment.services:
        for note in (*service.faults, *_pool_notes(service), *launcher.notes(service)):
            pools.setdefault(note, []).append(service.name)
    lines = [*_fleet_notes(deployment), *(f"{', '.join(names)}: {note}" for note, names in pools.items())]
    return list(map(one_line, lines))


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def checkpoint_needed(deployment: ExportedDeployment) -> str:
    model = deployment.model
    planned = deployment.services[0].system.precision.experts
    cause = f"No checkpoint is known for {model.name}."
    if model.hf_ids:
        cause = f"The plan has {planned} experts, but those of {model.hf_ids[0]} are {model.precision.experts}."
    return one_line(f"{cause} Name a checkpoint with {planned} experts: export with --model-path, or set MODEL.")


def _pool_notes(service: Service) -> Iterator[str]:
    support = service.support
    engine = service.system.engine.name
    if support.unconfirmed:
        yield f"Unconfirmed: {engine} {support.unconfirmed}."
    if support.library_name != service.library:
        yield f"The plan counts on {support.library_name}. The scripts ask for {service.library}; install it as that."
    if service.pool.ep > 1 and not (service.placement or service.balanced_online):
        yield f"Experts stay in checkpoint order: {engine} {support.no_balancer}."
    if service.pool.host_gib_per_gpu:
        where = "/dev/shm, which must be that large" if service.system.engine.host_cache_in_shm else "host memory"
        yield f"The host cache takes {service.node_host_cache_gib:,} GiB on each of an instance's nodes, in {where}."
    if service.stream_interval > 1:
        yield (
            f"An instance streams to {service.streams:,} clients, so its front end gets {service.front_end_workers} "
            f"workers and sends {service.stream_interval} tokens at a time. Those sizes are assumed; watch its CPU."
        )


def _fleet_notes(deployment: ExportedDeployment) -> Iterator[str]:
    plan = deployment.plan
    model = deployment.model
    system = deployment.services[0].system
    if deployment.checkpoint is None:
        yield checkpoint_needed(deployment)
    elif system.precision.experts != model.precision.experts:
        yield f"The checkpoint must have {system.precision.experts} experts; the scripts do not quantize it."
    for option, checkpoint in deployment.checkpoints.items():
        if checkpoint.startswith("~"):
            yield f"The ~ in {option} reaches the engine as it is. Give the checkpoint's full path on the nodes."
    if model.max_context and deployment.longest_request > model.max_context:
        yield (
            f"The longest request is past the {model.max_context:,} tokens in the model's config, so the engine will "
            "refuse the context length. Extend it there, as the model's publisher describes."
        )
    if system.kv_dtype != plan.problem.kv_dtype:
        yield f"The engine has no {plan.problem.kv_dtype} cache for this model, so it gets {system.kv_dtype}."
    if deployment.chat_format is UNKNOWN:
        yield (
            f"No tool-call or reasoning parser is known for {model.name}, so both reach clients as plain text. If the "
            "engine asks to run the checkpoint's code, and you trust it, export with --trust-remote-code."
        )
    if plan.problem.combine_dtype != "bf16":
        yield f"The plan combines experts' results in {plan.problem.combine_dtype}; the scripts leave that at BF16."
    for role in dict.fromkeys(pool.role for pool in plan.pools):
        if len({pool.gpus for pool in plan.pools if pool.role is role}) > 1:
            yield f"The {role} instances differ in size, but the router gives each the same load. Plan again."
