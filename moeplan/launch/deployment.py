"""A plan as it is to be launched: its services, its checkpoint and its nodes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from costmodel.context import max_context
from costmodel.deployment import Deployment
from costmodel.errors import InputError
from costmodel.groups import balancing
from costmodel.roles import Phase
from costmodel.specs import Model
from costmodel.system import System
from moeplan.documents import tasks
from moeplan.documents.placement import Placement
from moeplan.documents.plan import PlanDocument
from moeplan.launch.benchmark.alone import lone_runs
from moeplan.launch.benchmark.runs import Run
from moeplan.launch.chat_formats import ChatFormat, chat_format
from moeplan.launch.process import Variable
from moeplan.launch.runnable import as_it_runs, check_fleet
from moeplan.launch.service import Instance, Service
from studies.pools import PlannedPool, pool_names
from studies.tune.benchmark import Benchmark


@dataclass(frozen=True)
class ExportedDeployment:
    plan: PlanDocument
    services: list[Service]
    checkpoint: str | None  # None if the user has to name one
    given_name: str | None = None  # the model's name for clients, if the user gave one
    trust_given: bool = False  # the user trusts the checkpoint's code
    is_trial: bool = False  # one instance of each pool, started only to be measured
    lone_runs: Sequence[Run] = ()  # the runs of a trial of a single instance, which starts without the other phase

    @classmethod
    def of(cls, plan: PlanDocument, model_path: str | None = None, engine_version: str | None = None) -> Self:
        """The whole plan. `engine_version` replaces the plan's."""
        systems = _systems(plan, engine_version or plan.problem.engine_version)
        check_fleet(plan, systems)
        names = pool_names([pool.phase for pool in plan.pools])
        services = [
            _service(plan, pool, systems[pool.phase], name) for pool, name in zip(plan.pools, names, strict=True)
        ]
        return cls(plan, services, _checkpoint(plan, services[0].system, model_path))

    @classmethod
    def alone(cls, plan: PlanDocument, pool: PlannedPool, benchmark: Benchmark, model_path: str | None) -> Self:
        """One instance of a pool that may not be in the plan. It takes no longer requests than its own cache holds."""
        system = _systems(plan, plan.problem.engine_version)[pool.phase]
        held = max_context(Deployment((pool.pool(system),)), plan.workload)
        plan = plan.replace(max_context=min(plan.max_context or held, held))
        service = _service(plan, pool, system, pool.phase)
        runs = lone_runs(benchmark, pool, service.balanced_online)
        return cls(plan, [service], _checkpoint(plan, system, model_path), is_trial=True, lone_runs=runs)

    def serving(self, name: str | None, trust_remote_code: bool) -> Self:
        """The deployment under this name for clients.

        SGLang reads a colon in a model's name as the start of an adapter's, and Dynamo splits it into several.
        """
        if name is not None and not (name.isprintable() and re.fullmatch(r"(?!-)[^\s:,]+", name)):
            raise InputError(
                f"--served-name {name!r} is not valid. Give one without spaces, colons, commas or a hyphen first."
            )
        return replace(self, given_name=name, trust_given=trust_remote_code)

    def first_instances(self) -> Self:
        """One instance of each phase's largest pool, where the plan puts it."""
        largest = [
            max(
                (service for service in self.services if service.role is role),
                key=lambda service: service.pool.instances * service.pool.gpus,
            )
            for role in dict.fromkeys(service.role for service in self.services)
        ]
        return replace(self, services=[replace(service, instances=service.instances[:1]) for service in largest])

    def trial(self) -> Self:
        """The same instances on nodes of their own, numbered from 0."""
        first = self.first_instances()
        used = sorted({node for instance in first.instances for node in instance.nodes})
        services = [
            replace(service, instances=[instance._replace(nodes=[used.index(node) for node in instance.nodes])])
            for service, instance in zip(first.services, first.instances, strict=True)
        ]
        return replace(self, services=services, is_trial=True)

    @property
    def is_alone(self) -> bool:
        return bool(self.lone_runs)

    @property
    def served_name(self) -> str | Variable:
        return self.given_name or Variable.MODEL

    @property
    def chat_format(self) -> ChatFormat:
        """The checkpoint's chat format. Where a folder's name says nothing of it, the name in the plan decides."""
        planned = self.plan.problem.model
        names = [self.checkpoint or self.model.name]
        if self.checkpoint not in self.model.hf_ids:
            names += [planned if isinstance(planned, str) else self.model.name, *self.model.hf_ids[:1]]
        return chat_format(self.model, names)

    @property
    def trusts_remote_code(self) -> bool:
        return self.trust_given or self.chat_format.has_custom_tokenizer

    @property
    def model(self) -> Model:
        return self.services[0].system.model

    @property
    def checkpoints(self) -> dict[str, str]:
        """The checkpoints that are known, by the option that names each."""
        draft_model = next((service.draft_model for service in self.services if service.draft_model), None)
        named = {"--model-path": self.checkpoint, "--draft-model": draft_model}
        return {option: checkpoint for option, checkpoint in named.items() if checkpoint}

    @property
    def checkpoint_folders(self) -> dict[str, str]:
        """The checkpoints that are paths on the nodes."""
        return {option: path for option, path in self.checkpoints.items() if path.startswith("/")}

    @property
    def prompts_repeat(self) -> bool:
        return self.services[0].prompts_repeat

    @property
    def disaggregated(self) -> bool:
        return self.services[0].role.disaggregated

    @cached_property
    def longest_request(self) -> int:
        """The longest request, in tokens. A plan that was stored without one takes what its pools hold."""
        if self.plan.max_context:
            return self.plan.max_context
        as_launched = self.plan.replace(pools=[service.pool for service in self.services])
        systems = {service.pool.phase: service.system for service in self.services}
        return max_context(as_launched.deployment(systems), self.plan.workload)

    @property
    def context(self) -> int:
        """The engines' context limit, which must be the same in all pools."""
        first = self.services[0]
        return self.longest_request + first.system.engine.unusable_context(first.drafts)

    @property
    def instances(self) -> list[Instance]:
        return [instance for service in self.services for instance in service.instances]

    @property
    def prefill_instances(self) -> list[Instance]:
        return [instance for service in self.services if service.role.sends_cache for instance in service.instances]

    @property
    def decode_instances(self) -> list[Instance]:
        return [instance for service in self.services if service.role.receives_cache for instance in service.instances]

    @property
    def nodes(self) -> int:
        """Counts idle nodes before the last used one, since a node's number says which NVLink domain it is in."""
        return 1 + max(node for instance in self.instances for node in instance.nodes)


def _systems(plan: PlanDocument, engine_version: str | None) -> dict[Phase, System]:
    """Each phase's system. A stored plan may have unequal attention TPs without a pin, or no room for long requests."""
    systems = tasks.systems(plan.problem.replace(engine_version=engine_version), plan.workload)
    unequal_tp = len({pool.attention_tp for pool in plan.pools}) > 1
    return {
        phase: system.replace(unequal_tp=unequal_tp, min_context=system.min_context if plan.max_context else 0)
        for phase, system in systems.items()
    }


def _service(plan: PlanDocument, stored: PlannedPool, system: System, name: str) -> Service:
    pool, faults = as_it_runs(plan, stored, system)
    return Service(
        name=name,
        pool=pool,
        system=system,
        workload=plan.workload,
        instances=[Instance(*location) for location in zip(pool.nodes, pool.first_gpu, strict=True)],
        drafts=pool.draft_tokens if pool.role.decodes else max(p.draft_tokens for p in plan.pools),
        placement=_placement(plan, pool, system),
        prefix_cache=plan.prefix_cache,
        must_survive=bool(plan.problem.survive),
        faults=faults,
    )


def _placement(plan: PlanDocument, pool: PlannedPool, system: System) -> Placement | None:
    if not (system.recorded_loads and pool.ep > 1 and balancing(system, pool.candidate(plan.workload)) == "placement"):
        return None
    placement = plan.placement(pool)
    if (placement.gpus, placement.redundant) != (pool.ep, pool.redundant_experts):
        raise InputError(
            f"{pool.placement} is for EP{placement.gpus} with {placement.redundant} redundant experts, but the plan's "
            f"{pool.phase} pool has EP{pool.ep} with {pool.redundant_experts}. Run `moeplan optimize` again."
        )
    return placement


def _checkpoint(plan: PlanDocument, system: System, given: str | None) -> str | None:
    if given is None:
        return _known_checkpoint(plan, system)
    if not given.strip() or given.startswith("-") or "\0" in given:
        raise InputError(
            f"--model-path {given!r} would not reach the engine as a path. "
            "Give a Hugging Face id, or the checkpoint's folder on the nodes."
        )
    return given


def _known_checkpoint(plan: PlanDocument, system: System) -> str | None:
    ids = system.model.hf_ids
    named = plan.problem.model
    if not ids or system.precision != system.model.precision:
        return None
    return named if isinstance(named, str) and named in ids else ids[0]
