"""An accelerator and the links around it. Hardware files hold these fields, in data-sheet units."""

from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from costmodel.limits import MAX_INSTANCE_GPUS
from costmodel.specs.base import Spec
from costmodel.specs.dtypes import MathDtype
from costmodel.specs.network import NIC_LATENCY_US, Network

GIB = 2**30
LEAST_MARGIN = 0.02  # share of the memory that is lost to fragmentation


class Gpu(Spec):
    name: str
    kernels: str  # the set of kernel coefficients that it runs with, from presets/kernels
    memory_gib: PositiveFloat  # what CUDA or HIP offers a process
    hbm_tb_s: PositiveFloat
    bf16_tflops: PositiveFloat  # dense
    fp8_tflops: PositiveFloat | None = None
    fp4_tflops: PositiveFloat | None = None
    sms: PositiveInt
    gpus_per_node: PositiveInt = Field(8, le=MAX_INSTANCE_GPUS)
    domain_gpus: PositiveInt = Field(8, le=MAX_INSTANCE_GPUS)  # GPUs that reach each other over the scale-up link
    link_gb_s: PositiveFloat  # scale-up, one direction
    link_is_mesh: bool = False  # point-to-point links: a part of the node gets a part of the bandwidth
    nic_gb_s: PositiveFloat
    network: Network = "infiniband"
    nic_latency_us: NonNegativeFloat = NIC_LATENCY_US["infiniband"]
    host_memory_gib: NonNegativeFloat = 1024  # of a node; assumed
    host_gb_s: PositiveFloat = 38  # from the host to one GPU, as H200s restored caches in service

    @model_validator(mode="after")
    def _whole_nodes(self) -> Self:
        if self.domain_gpus % self.gpus_per_node:
            raise ValueError(f"domain_gpus ({self.domain_gpus}) must be whole nodes of {self.gpus_per_node} GPUs.")
        return self

    @property
    def memory_bytes(self) -> float:
        return self.memory_gib * GIB

    @property
    def hbm_bytes_per_s(self) -> float:
        return self.hbm_tb_s * 1e12

    @property
    def link_bytes_per_s(self) -> float:
        return self.link_gb_s * 1e9

    @property
    def nic_bytes_per_s(self) -> float:
        return self.nic_gb_s * 1e9

    def on(self, network: Network | None) -> Self:
        """The same GPU on another fabric; None leaves it on its own."""
        if network is None or network == self.network:
            return self
        return self.replace(network=network, nic_latency_us=NIC_LATENCY_US[network])

    def flops_per_s(self, dtype: MathDtype) -> float:
        """The dense peak; a format without tensor cores runs in the next wider one."""
        fp8 = self.fp8_tflops or self.bf16_tflops
        return {"bf16": self.bf16_tflops, "fp8": fp8, "fp4": self.fp4_tflops or fp8}[dtype] * 1e12
