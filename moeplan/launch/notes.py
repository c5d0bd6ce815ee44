"""What to know before launching: what is missing, and where the engine may not run the plan as it was made."""

from collections.abc import Iterator

from moeplan.launch.deployment import Deployment
from moeplan.launch.engines.launcher import Launcher


def notes(launcher: Launcher) -> list[str]:
    """A note that applies to several pools is given once."""
    deployment, pools = launcher.deployment, dict[str, list[str]]()
    for service in deployment.services:
        for note in launcher.notes(service):
            pools.setdefault(note, []).append(service.name)
    lines = [*_fleet_notes(deployment), *(f"{', '.join(names)}: {note}" for note, names in pools.items())]
    return list(map(one_line, lines))


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def checkpoint_needed(deployment: Deployment) -> str:
    model, planned = deployment.model, deployment.services[0].system.precision.experts
    cause = f"No checkpoint is known for {model.name}."
    if model.hf_ids:
        cause = f"The plan has {planned} experts, but those of {model.hf_ids[0]} are {model.precision.experts}."
    return one_line(f"{cause} Name a checkpoint with {planned} experts: export with --model-path, or set MODEL.")


def _fleet_notes(deployment: Deployment) -> Iterator[str]:
    plan, model = deployment.plan, deployment.model
    if deployment.checkpoint is None:
        yield checkpoint_needed(deployment)
    elif (planned := deployment.services[0].system.precision.experts) != model.precision.experts:
        yield f"The checkpoint must have {planned} experts; the scripts do not quantize it."
    if model.max_context and deployment.context > model.max_context:
        yield (
            f"The longest request is past the {model.max_context:,} tokens in the model's config, so the engine will "
            "refuse the context length. Extend it there, as the model's publisher describes."
        )
    for system in {s.system.library_name: s.system for s in deployment.services if s.pool.all_to_all}.values():
        if system.library_name != ("mori" if system.vendor == "amd" else "deepep"):
            yield f"The plan counts on the all-to-all library {system.library_name}, and the scripts do not select it."
    if plan.problem.combine_dtype != "bf16":
        yield f"The plan combines experts' results in {plan.problem.combine_dtype}; the scripts leave that at BF16."
    if model.drafts_in_parallel and any(service.drafts for service in deployment.services):
        yield f"{model.name} drafts all tokens in one pass. The scripts ask for MTP; name the engine's method for it."
    for role in dict.fromkeys(pool.role for pool in plan.pools):
        if len({pool.gpus for pool in plan.pools if pool.role is role}) > 1:
            yield f"The {role} instances differ in size, and the router does not weigh them by their capacity."
