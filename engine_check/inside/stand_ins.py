"""Modules that stand in for the libraries which need a GPU, or which starting a text model does not use."""

import contextlib
import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

KERNELS = """cuda cutlass deep_gemm flash_attn flash_mla flashinfer humming nixl nvtx pynvml quack sgl_fa3 sgl_flash_mla
    sgl_kernel tilelang tokenspeed_mla torch_memory_saver triton triton_kernels tvm_ffi"""
MEDIA = "av cv2 decord scipy soundfile timm torchaudio torchcodec torchvision"
TEXT = """deepseek_recipe interegular lark llguidance mistral_common openai_harmony oss_harmony outlines outlines_core
    partial_json_parser sentencepiece sgl_deepseek_recipe tiktoken tml_renderers xgrammar"""
OTHERS = """IPython anthropic blake3 cbor2 datasets dateutil depyf distro easydict gguf grpc ijson mcp
    model_hosting_container_standards numba prometheus_fastapi_instrumentator python_multipart uvicorn uvloop watchfiles
    xxhash zstandard"""
PACKAGES = frozenset(f"{KERNELS} {MEDIA} {TEXT} {OTHERS}".split())
COMPILED = ("vllm._C", "vllm._moe_C", "vllm._flashmla", "vllm.cumem_allocator", "vllm.vllm_flash_attn._vllm")
VERSIONS = {"triton": "3.7.0"}

listeners: list[Callable[[str], None]] = []  # each is told the name of every stand-in that is called


def _refuse_special(name: str) -> None:
    if name.startswith("__"):
        raise AttributeError(name)


def announce(path: str) -> None:
    for listener in listeners:
        listener(path)


class StandInType(type):
    """A name taken from a stand-in module is a class, so that it may be a base class or an annotation."""

    def __getattr__(cls, name: str) -> Any:
        _refuse_special(name)
        member = named(f"{cls.__qualname__}.{name}")
        setattr(cls, name, member)
        return member

    def __getitem__(cls, _: object) -> Any:
        return cls

    __or__ = __ror__ = __getitem__

    def __iter__(cls) -> Iterator[Any]:
        return iter(())

    def __int__(cls) -> int:
        return 0


class StandIn(metaclass=StandInType):
    """What calling such a name gives. As a decorator it changes nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        vars(self)["_path"] = type(self).__qualname__
        announce(type(self).__qualname__)

    def __init_subclass__(cls, **_: Any) -> None:
        pass

    def __call__(self, *arguments: Any, **_: Any) -> Any:
        if len(arguments) == 1 and callable(arguments[0]):
            return arguments[0]
        announce(self._path)
        return self

    def __getattr__(self, name: str) -> Any:
        _refuse_special(name)
        member = StandIn.__new__(StandIn)
        vars(member)["_path"] = f"{vars(self).get('_path', type(self).__qualname__)}.{name}"
        return member

    def _same(self, *_: Any) -> Any:
        return self

    __getitem__ = __enter__ = __neg__ = __mod__ = __pow__ = __and__ = __or__ = __lshift__ = __rshift__ = _same
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _same
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _same

    def __exit__(self, *_: object) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> dict[str, str]:
        return {"type": "any"}


def named(path: str) -> Any:
    if path.endswith(("_bytes", "workspace_size")):
        return lambda *_, **__: 0
    if "Error" in path.rpartition(".")[2]:
        return type(path, (Exception,), {})
    return StandInType(path.rpartition(".")[2], (StandIn,), {"__qualname__": path})


class StandInModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name == "__version__":
            return VERSIONS.get(self.__name__, "99.0.0")
        _refuse_special(name)
        member = named(f"{self.__name__}.{name}")
        setattr(self, name, member)
        return member


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] in PACKAGES or name.startswith(COMPILED):
            return importlib.machinery.ModuleSpec(name, self, origin=__file__, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        module = StandInModule(spec.name)
        module.__file__ = __file__
        return module

    def exec_module(self, module: types.ModuleType) -> None:
        pass


def install() -> None:
    """PyTorch and transformers look for these libraries first, so that they alone know them to be absent."""
    import torch._dynamo
    import torch._inductor.compile_fx
    import torch._inductor.pattern_matcher
    import torch._inductor.select_algorithm  # noqa: F401
    from transformers.utils import import_utils

    for name, probe in vars(import_utils).copy().items():
        if name.startswith("is_") and name.endswith("_available") and hasattr(probe, "cache_info"):
            with contextlib.suppress(TypeError):  # some take an argument
                probe()
    for module in ("image_utils", "modeling_utils", "processing_utils"):
        importlib.import_module(f"transformers.{module}")
    sys.meta_path.insert(0, Finder())
