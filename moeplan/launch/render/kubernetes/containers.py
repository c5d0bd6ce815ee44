"""A process as a container's command and environment. Each pod has its own address and GPUs, so no port is shifted."""

import shlex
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
    Tokenizer,
    Value,
    Variable,
    pieces,
    placeholders,
)
from moeplan.launch.render.bash import key_argument, quote
from moeplan.launch.render.kubernetes.documents import Manifest, present

FILES_FOLDER = "/etc/moeplan"
POD_INTERFACES = "0.0.0.0"  # probes and sidecars call different ones; a NetworkPolicy says who else may
REFERENCES = {
    Variable.MODEL: "$(MODEL)",
    Variable.NODE_RANK: "$(LWS_WORKER_INDEX)",
    Variable.HEAD_ADDRESS: "$(LWS_LEADER_ADDRESS)",
    Variable.OWN_ADDRESS: "$(POD_IP)",
}


@dataclass(frozen=True)
class Filler:
    """Fills placeholders with what is known now, or with references that Kubernetes expands in each pod."""

    model: str | None  # None if the key MODEL of `model_map` has it
    model_map: str
    key_secret: str  # its key API_KEY is the API key, if the Secret exists
    router_url: str
    addresses: Mapping[int, str] = field(default_factory=dict)  # by node

    def container(self, name: str, image: str, process: Process) -> Manifest:
        """The container of a process. Kubernetes has no arithmetic or conditions, so a shell adds what needs them."""
        computed = [argument for argument in process.arguments if self._in_shell(argument)]
        args = [self.word(value) for argument in process.arguments if argument not in computed for value in argument]
        command = list(process.program)
        shell_words = [word for word in map(self._in_shell, computed) if word]
        lines = [" ".join(['exec "$@"', *shell_words])]
        if process.program_with_key:
            lines.insert(0, f'[[ -z $API_KEY ]] || set -- {shlex.join(process.program_with_key)} "${{@:2}}"')
        if computed or process.program_with_key:
            command = self.through_bash("\n".join(lines), command)
        return present(name=name, image=image, command=command, args=args, env=list(self._env(process)))

    def through_bash(self, script: str, command: list[str]) -> list[str]:
        """The script gets the command and the container's `args` as its arguments."""
        return ["bash", "-c", self.word(script), "bash", *command]

    def _in_shell(self, argument: Argument) -> str | None:
        """The flag and its value in bash, if only a shell can compute it."""
        match argument:
            case (str(flag), StartRank(ranks_per_node)):
                return f"{flag} $((LWS_WORKER_INDEX * {ranks_per_node}))"
            case (str(flag), Tokenizer() as tokenizer) if self.model is None:
                return f"{flag} {quote(tokenizer)}"
        return key_argument(argument)

    def _env(self, process: Process) -> Iterator[Manifest]:
        in_arguments = placeholders(*(value for argument in process.arguments for value in argument))
        used = in_arguments + placeholders(*process.env.values())
        key = {"valueFrom": {"secretKeyRef": {"name": self.key_secret, "key": "API_KEY", "optional": True}}}
        if Variable.OWN_ADDRESS in used:
            yield {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        if self.model is None and any(piece is Variable.MODEL or isinstance(piece, Tokenizer) for piece in used):
            yield {"name": "MODEL", "valueFrom": {"configMapKeyRef": {"name": self.model_map, "key": "MODEL"}}}
        if Variable.API_KEY in in_arguments or process.program_with_key:
            yield {"name": "API_KEY", **key}
        for name, value in process.env.items():
            yield {"name": name, **(key if value is Variable.API_KEY else {"value": self.word(value)})}

    def word(self, value: Value) -> str:
        """A value as a word of a container. Kubernetes reads `$$` as `$`, so that text cannot become a reference."""
        return "".join(
            REFERENCES[piece]
            if isinstance(piece, Variable) and self._is_known_only_in_pod(piece)
            else self.text(piece, "$$")
            for piece in pieces(value)
        )

    def _is_known_only_in_pod(self, variable: Variable) -> bool:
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
            case Tokenizer(file) if self.model:
                return f"{self.model}/{file}" if self.model.startswith(("/", ".", "~")) else self.model
            case Variable.SERVER_ADDRESS | Variable.ROUTER_ADDRESS:
                return POD_INTERFACES
            case Variable.ROUTER_URL:
                return self.router_url
            case NodeAddress(node):
                return self.addresses[node]
            case Port():
                return str(piece.base)
            case File(name):
                return f"{FILES_FOLDER}/{name}"
        raise ValueError(f"{piece} differs from pod to pod")
