"""A process as a container's command and environment. Each pod has its own address and GPUs, so no port is shifted."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from moeplan.launch.process import (
    Argument,
    File,
    NodeAddress,
    Placeholder,
    Port,
    Process,
    StartRank,
    Value,
    Variable,
    pieces,
    placeholders,
)
from moeplan.launch.render.kubernetes.documents import Manifest, present

FILES_FOLDER = "/etc/moeplan"
REFERENCES = {
    Variable.MODEL: "$(MODEL)",
    Variable.NODE_RANK: "$(LWS_WORKER_INDEX)",
    Variable.HEAD_ADDRESS: "$(LWS_LEADER_ADDRESS)",
    Variable.OWN_ADDRESS: "$(POD_IP)",
}


@dataclass(frozen=True)
class Filler:
    """Fills placeholders with what is known now, or with references that Kubernetes expands in each pod."""

    model: str | None  # None: the key MODEL of `model_map` has it
    model_map: str
    router_url: str
    addresses: Mapping[int, str] = field(default_factory=dict)  # by node

    def container(self, name: str, image: str, process: Process) -> Manifest:
        """Kubernetes has no arithmetic and no random numbers, so a shell adds the arguments that need them."""
        computed = [argument for argument in process.arguments if _in_shell(argument)]
        args = [self.word(value) for argument in process.arguments if argument not in computed for value in argument]
        command = list(process.program)
        if computed:
            command = ["bash", "-c", " ".join(['exec "$@"', *map(_in_shell, computed)]), "bash", *command]
        return present(name=name, image=image, command=command, args=args, env=list(self._env(process)))

    def _env(self, process: Process) -> Iterator[Manifest]:
        used = placeholders(*(value for argument in process.arguments for value in argument), *process.env.values())
        if Variable.OWN_ADDRESS in used:
            yield {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        if Variable.MODEL in used and self.model is None:
            yield {"name": "MODEL", "valueFrom": {"configMapKeyRef": {"name": self.model_map, "key": "MODEL"}}}
        yield from ({"name": name, "value": self.word(value)} for name, value in process.env.items())

    def word(self, value: Value) -> str:
        """Kubernetes reads `$$` as `$`, so that text cannot become a reference."""
        return "".join(
            REFERENCES[piece] if isinstance(piece, Variable) and self._is_late(piece) else self.text(piece, "$$")
            for piece in pieces(value)
        )

    def _is_late(self, variable: Variable) -> bool:
        return variable in REFERENCES and not (variable is Variable.MODEL and self.model)

    def text(self, value: Value, dollar: str = "$") -> str:
        """A value that is the same in every pod."""
        return "".join(map(self._known, pieces(value))).replace("$", dollar)

    def _known(self, piece: str | Placeholder) -> str:
        match piece:
            case str():
                return piece
            case Variable.MODEL if self.model:
                return self.model
            case Variable.ROUTER_URL:
                return self.router_url
            case NodeAddress(node):
                return self.addresses[node]
            case Port():
                return str(piece.base)
            case File(name):
                return f"{FILES_FOLDER}/{name}"
        raise ValueError(f"{piece} differs from pod to pod")


def _in_shell(argument: Argument) -> str:
    """The flag and its value in bash, if only a shell can compute it; otherwise nothing."""
    match argument:
        case (str(flag), StartRank(ranks_per_node)):
            return f"{flag} $((LWS_WORKER_INDEX * {ranks_per_node}))"
        case (str(flag), Variable.RANDOM_SEED):
            return f"{flag} $RANDOM"
    return ""
