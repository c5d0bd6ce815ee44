"""The fabric between NVLink domains, and the libraries that run an all-to-all."""

from typing import Literal, NamedTuple

Network = Literal["infiniband", "roce", "efa"]
LibraryName = Literal["deepep", "deepep-v2", "deepep-v2-proxy", "uccl", "mori", "nvlink", "m2n", "none"]

# Across leaf switches (arXiv 2505.09343). EFA's is assumed, and the fit scales it.
NIC_LATENCY_US: dict[Network, float] = {"infiniband": 3.7, "roce": 5.6, "efa": 10.0}


class Library(NamedTuple):
    has_all_to_all: bool = True  # otherwise tokens are gathered with ordinary collectives
    vendor: str | None = None
    crosses_nics: bool = True
    proxied_on: tuple[Network, ...] = ()  # where its GPU-initiated transfers fall back on a CPU thread
    sm_speed: float = 1.0  # bytes that one SM moves in normal mode, over DeepEP V1's
    sets_sms: bool = True  # for prefill; otherwise its kernels take all
    deepep_limits: bool = False  # it has the limits and buffers of DeepEP's V1 kernels
    interface: LibraryName | None = None  # the library that an engine takes it for


LIBRARIES: dict[LibraryName, Library] = {
    "deepep": Library(proxied_on=("efa",), deepep_limits=True),
    "deepep-v2": Library(vendor="nvidia", sm_speed=2.0),  # its README saturates the NIC with half the SMs
    "deepep-v2-proxy": Library(
        vendor="nvidia", proxied_on=("infiniband", "roce", "efa"), sm_speed=2.0, interface="deepep-v2"
    ),
    "uccl": Library(deepep_limits=True, interface="deepep"),  # built around batching CPU threads
    "mori": Library(vendor="amd", deepep_limits=True),  # assumed to be like DeepEP
    "nvlink": Library(vendor="nvidia", crosses_nics=False, sets_sms=False),  # the one-sided kernels made for NVL72
    "m2n": Library(sets_sms=False),  # between attention GPUs and expert GPUs
    "none": Library(has_all_to_all=False, sets_sms=False),
}
