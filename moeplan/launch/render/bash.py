"""A value as one word of bash: its text is quoted, and its placeholders read what common.sh sets."""

import re
import shlex
from itertools import groupby

from moeplan.launch.process import (
    Argument,
    File,
    NodeAddress,
    Placeholder,
    Port,
    StartRank,
    Tokenizer,
    Value,
    Variable,
    pieces,
    placeholders,
)

VARIABLES = {
    Variable.MODEL: '"$MODEL"',
    Variable.NODE_RANK: '"$rank"',
    Variable.HEAD_ADDRESS: '"$head"',
    Variable.OWN_ADDRESS: '"$address"',
    Variable.SERVER_ADDRESS: '"$address"',
    Variable.ROUTER_ADDRESS: '"$listen"',
    Variable.ROUTER_URL: '"$URL"',
    Variable.API_KEY: '"$API_KEY"',
}


def quote(value: Value) -> str:
    word = ""
    for is_text, run in groupby(pieces(value), key=lambda piece: isinstance(piece, str)):
        text = "".join(piece if isinstance(piece, str) else _expansion(piece) for piece in run)
        word += shlex.quote(text) if is_text else text
    return word


def key_argument(argument: Argument) -> str | None:
    """A flag that takes the API key, as a word that vanishes when there is none. None for any other argument."""
    return f'${{API_KEY:+"{argument[0]}=$API_KEY"}}' if Variable.API_KEY in argument else None


def path_variable(file: File) -> str | None:
    """The variable that holds the path of a file with placeholders, which is written at start time.

    None for any other file, which lies beside the script.
    """
    return "path_" + re.sub(r"\W", "_", file.name, flags=re.ASCII) if placeholders(file.content) else None


def _expansion(placeholder: Placeholder) -> str:
    match placeholder:
        case Variable():
            return VARIABLES[placeholder]
        case NodeAddress(node):
            return f'"${{addresses[{node}]}}"'
        case Tokenizer(file):
            return f'"$MODEL$([[ $MODEL != [/.~]* && ! -d $MODEL ]] || echo /{file})"'
        case Port(_, base, stride):
            if not stride:
                return str(base)
            offset = f"{stride} * first_gpu" if stride > 1 else "first_gpu"
            return f"$(({base} + {offset}))"
        case StartRank(ranks_per_node):
            return f"$((rank * {ranks_per_node}))"
        case File(name):
            variable = path_variable(placeholder)
            return f'"${variable}"' if variable else f'"$here"/{shlex.quote(name)}'
