"""What only the user knows about the cluster. Each field is an option of `export`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import PurePosixPath
from typing import NamedTuple

from costmodel.errors import InputError

DEFAULT_NAME = "moeplan"
DEFAULT_MOUNT = "/models"
LOOPBACK = "127.0.0.1"
MAX_NAME = 33
LABEL = r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"  # a label of a DNS name
DOMAIN = rf"{LABEL}(?:\.{LABEL})*"
WORD = r"[A-Za-z0-9](?:[-\w.]{0,61}[A-Za-z0-9])?"  # a Kubernetes label's name or value
OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
FOLDER = r"(?:/(?!\.\.(?:[/:]|$))[^/:,\x00-\x1f]+)+/?"

IMAGE = r"[\w./][!-~]*", "an image's name, without spaces"
SELECTOR = rf"(?:{DOMAIN}/)?{WORD}=(?:{WORD})?", "a node label as KEY=VALUE, such as nvidia.com/gpu.product=NVIDIA-H200"
SLURM_NAME = r"\w[-\w.,+@]*", "letters, digits and - _ . , + @, which are safe in an #SBATCH line"
# By field: the pattern of its values, and the same in words.
FORMS = {
    "listen": (
        rf"{OCTET}(?:\.{OCTET}){{3}}|(?=.*[A-Za-z])(?i:{DOMAIN})",
        "an IPv4 address or a host name, without a port, such as 10.0.0.5; 0.0.0.0 is every interface",
    ),
    # 33 is a DisaggregatedSet's limit, and leaves room for the pool's name and number in each pod's name.
    "name": (
        r"[a-z](?:[-a-z0-9]{0,31}[a-z0-9])?",
        "at most 33 lower-case letters, digits and inner hyphens, with a letter first",
    ),
    "namespace": (LABEL, "at most 63 lower-case letters, digits and inner hyphens"),
    "image": IMAGE,
    "prefill_image": IMAGE,
    "router_image": IMAGE,
    "benchmark_image": IMAGE,
    "weights_volume": (
        rf"(?:{DOMAIN}|{FOLDER})(?::{FOLDER})?",
        "CLAIM or /FOLDER, optionally with :/MOUNT; a claim's name in lower case, and folders without , : or ..",
    ),
    "rdma": (
        rf"(?!\w+\.com/gpu\b){DOMAIN}/{WORD}(?:=[1-9][0-9]{{0,3}})?",
        "the RDMA resource's name, such as rdma/ib, or NAME=COUNT",
    ),
    "node_selector": SELECTOR,
    "prefill_node_selector": SELECTOR,
    "router_url": (r"https?://[!-~]+", "a URL, such as http://my-gateway:80"),
    "account": SLURM_NAME,
    "partition": SLURM_NAME,
    "prefill_partition": SLURM_NAME,
    "time": (r"(?:[0-9]+-)?[0-9]+(?::[0-9]+){0,2}|UNLIMITED", "minutes, HH:MM:SS, DAYS-HH:MM:SS or UNLIMITED"),
}


class Volume(NamedTuple):
    source: str  # a folder on the nodes, or the name of a PersistentVolumeClaim
    mount: str

    @property
    def on_nodes(self) -> bool:
        return self.source.startswith("/")

    def holds(self, path: str) -> bool:
        return PurePosixPath(path).is_relative_to(self.mount)


@dataclass(frozen=True)
class Site:
    listen: str | None = None
    name: str | None = None
    namespace: str | None = None
    image: str | None = None
    prefill_image: str | None = None
    router_image: str | None = None
    benchmark_image: str | None = None
    weights_volume: str | None = None
    rdma: str | None = None
    node_selector: tuple[str, ...] = ()
    prefill_node_selector: tuple[str, ...] = ()
    router_url: str | None = None
    account: str | None = None
    partition: str | None = None
    prefill_partition: str | None = None
    time: str | None = None

    def __post_init__(self) -> None:
        for name, value in self.given():
            pattern, form = FORMS[name]
            if not re.fullmatch(pattern, value, re.ASCII):
                raise InputError(f"{option(name)} {value!r} is not valid. Give {form}.")

    def given(self) -> Iterator[tuple[str, str]]:
        """Each value that the user gave, with its field."""
        return ((field.name, value) for field in fields(self) for value in self.values(field.name))

    def values(self, field: str) -> list[str]:
        value = getattr(self, field)
        return [value] if isinstance(value, str) else list(value or ())

    @property
    def weights(self) -> Volume | None:
        """The weights' volume, if any. A folder on the nodes keeps its path, unless the user names another."""
        if self.weights_volume is None:
            return None
        source, _, mount = self.weights_volume.partition(":")
        return Volume(source, mount or (source if source.startswith("/") else DEFAULT_MOUNT))


def option(field: str) -> str:
    return f"--{field.replace('_', '-')}"
