"""A pretend machine: CUDA devices that hold nothing, process groups without peers, and no network."""

import importlib
import platform
import socket
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

from engine_check.inside.stand_ins import StandIn, announce, named
from engine_check.messages import Device

COMPILED_OPS = ("_C", "_moe_C", "_C_cache_ops", "sgl_kernel")
CONTEXT_BYTES = 2**30
WITHOUT_VALUES = {"allclose": True, "equal": True}  # the engines compare a checkpoint's scales


def unplug_network() -> None:
    def refuse(*arguments: Any, **_: Any) -> NoReturn:
        raise OSError(f"the check has no network: {arguments[-1]}")

    for method in ("connect", "connect_ex", "sendto", "listen"):
        setattr(socket.socket, method, refuse)
    bind = socket.socket.bind  # the engines look for free ports
    socket.socket.bind = lambda self, _: bind(self, ("127.0.0.1", 0))  # type: ignore[method-assign]
    resolve = socket.getaddrinfo
    vars(socket).update(
        getaddrinfo=lambda _, *rest, **options: resolve("127.0.0.1", *rest, **options),
        gethostbyname=lambda _: "127.0.0.1",
        getfqdn=lambda name="": name or "localhost",
    )


def plug_in(device: Device) -> None:
    """The engines remember the generation from their import on, so a later call may change only the rest."""
    major, minor = device.capability
    properties = SimpleNamespace(
        name=device.name,
        major=major,
        minor=minor,
        total_memory=device.memory_bytes,
        multi_processor_count=device.sms,
        shared_memory_per_block_optin=227 * 1024,
        shared_memory_per_multiprocessor=228 * 1024,
        L2_cache_size=50 * 2**20,
        warp_size=32,
        is_integrated=False,
        gcnArchName="",
        uuid="0",
    )
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": device.per_node,
        "current_device": 0,
        "current_stream": StandIn(),
        "get_device_capability": device.capability,
        "get_device_name": device.name,
        "get_device_properties": properties,
        "mem_get_info": (device.memory_bytes - CONTEXT_BYTES, device.memory_bytes),
    } | dict.fromkeys(("set_device", "synchronize", "empty_cache", "set_stream", "_lazy_init"))
    for name, answer in answers.items():
        setattr(torch.cuda, name, always(answer))
    vars(torch.cuda).update(Stream=named("Stream"), Event=named("Event"), stream=named("stream"))
    vars(torch.accelerator).update(device_index=named("device_index"))
    vars(torch.accelerator).update(current_device_index=always(0), synchronize=always(None), empty_cache=always(None))
    platform.machine = always("aarch64" if device.in_rack else "x86_64")  # vLLM tells an NVL72 by its Arm hosts
    torch.version.cuda = "13.0"
    target = SimpleNamespace(backend="cuda", arch=10 * major + minor, warp_size=32)
    importlib.import_module("triton.runtime").driver.active.get_current_target = always(target)


def always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


class CompiledOps:
    """One namespace of `torch.ops`. Asked what the GPU supports, it says everything but FP4 before Blackwell."""

    def __init__(self, namespace: str) -> None:
        self._ops = named(namespace)()

    def __getattr__(self, name: str) -> Any:
        if "support" in name:
            return always("fp4" not in name or torch.cuda.get_device_capability() >= (10, 0))
        op = getattr(self._ops, name)
        setattr(self, name, op)
        return op

    def shaped_by(self, name: str, shapes: Callable[..., Any]) -> Callable[..., Any]:
        """An engine describes the results of some operators for the compiler."""

        def op(*arguments: Any, **options: Any) -> Any:
            announce(f"ops.{name}")
            return shapes(*arguments, **options)

        vars(op).update(default=op, out=self._ops.out)
        setattr(self, name, op)
        return shapes


def stand_in_for_compiled_ops() -> None:
    for namespace in COMPILED_OPS:
        setattr(torch.ops, namespace, CompiledOps(namespace))
    register = torch.library.register_fake

    def register_if_real(op: Any, *rest: Any, **options: Any) -> Any:
        namespace, _, name = str(op).partition("::")
        if namespace in COMPILED_OPS:
            return partial(getattr(torch.ops, namespace).shaped_by, name)
        return (lambda function: function) if isinstance(op, StandIn) else register(op, *rest, **options)

    torch.library.register_fake = register_if_real


class CudaAs(TorchFunctionMode):
    """Sends tensors that are meant for a GPU to another device."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, function: Any, _: Any, arguments: Sequence[Any] = (), options: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if str(getattr(function, "__module__", "")).startswith(("torch._ops.sglang", "torch._ops.vllm")):
            announce(f"ops.{name}")  # on the meta device, an engine's own operator gives only a shape
        if name in ("cuda", "pin_memory"):
            return arguments[0]
        if function == torch.Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return arguments[0].is_meta
        if name in WITHOUT_VALUES and arguments[0].is_meta:
            return WITHOUT_VALUES[name]
        if name == "to":
            kinds = ("cuda",) if arguments[0].is_meta else ("cuda", "meta")
            arguments = [self.device if _is_device_of_kind(argument, kinds) else argument for argument in arguments]
        if name == "__getitem__" and any(getattr(index, "is_meta", False) for index in tree_leaves(arguments[1])):
            arguments = [arguments[0].to("meta"), arguments[1]]  # a real table, such as the placement
        options = {key: value for key, value in (options or {}).items() if key != "pin_memory"}
        if _is_device_of_kind(options.get("device"), ("cuda",)) or isinstance(options.get("device"), int):
            options["device"] = self.device
        return function(*arguments, **options)


def _is_device_of_kind(device: object, kinds: tuple[str, ...]) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith(kinds)


def join_world(gpus: int, rank: int) -> None:
    dist.init_process_group("fake", rank=rank, world_size=gpus, store=FakeStore())


class Group:
    """In place of either engine's GroupCoordinator. Whatever else is asked of it is None."""

    def __init__(self, group_ranks: list[list[int]], *_: Any, **__: Any) -> None:
        self.rank = dist.get_rank()
        self.local_rank = 0
        (self.ranks,) = (ranks for ranks in group_ranks if self.rank in ranks)
        self.world_size = len(self.ranks)
        self.rank_in_group = self.ranks.index(self.rank)
        self.first_rank, self.last_rank = self.ranks[0], self.ranks[-1]
        self.is_first_rank, self.is_last_rank = self.rank == self.first_rank, self.rank == self.last_rank
        self.device_group = self.cpu_group = dist.new_group(self.ranks, backend="fake")
        self.device = torch.device("meta")
        self.unique_name = "group"

    def barrier(self) -> None:
        pass

    def all_gatherv(self, tensors: Any, *_: Any, **__: Any) -> Any:
        return tensors

    def allocate_combine_input(self, *_: Any, **__: Any) -> None:
        pass

    def dispatch(self, *tensors: Any, extra_tensors: Any = None, **_: Any) -> tuple[Any, ...]:
        """vLLM's gather of all ranks' tokens, which here brings no more of them."""
        return (*tensors[:3], extra_tensors) if extra_tensors is not None else tensors[:3]

    def dispatch_router_logits(self, *tensors: Any, extra_tensors: Any = None, **_: Any) -> tuple[Any, ...]:
        return (*tensors[:2], extra_tensors) if extra_tensors is not None else tensors[:2]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return None
