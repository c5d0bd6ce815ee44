"""What the columns of a trace mean: by a published schema, or as the user says."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from costmodel.errors import InputError, unknown
from moeplan.files.keys import fold


class Schema(NamedTuple):
    name: str
    time: str
    input: str
    output: str
    clock_s: float | None = None  # the unit of its times
    block_tokens: int | None = None
    marks: tuple[str, ...] = ()  # columns, of which any tells it from a later schema with the same three


SCOPE = "hash_id_scope"
MOONCAKE = Schema("Mooncake", "timestamp", "input_length", "output_length", 1e-3, 512)  # Dynamo's and guidellm's too
AIPERF = MOONCAKE._replace(name="AIPerf", marks=("delay", "delay_ms", "group_id"))
AZURE = Schema("Azure", "TIMESTAMP", "ContextTokens", "GeneratedTokens")
SCHEMAS = (
    MOONCAKE._replace(name="Bailian", clock_s=1.0, block_tokens=16, marks=("parent_chat_id",)),
    AIPERF,
    MOONCAKE,
    AZURE,
    Schema("WEKA", "t", "in", "out", 1.0, 64, marks=(SCOPE,)),
    Schema("BurstGPT", "Timestamp", "Request tokens", "Response tokens", 1.0),
    Schema("Vidur", "arrived_at", "num_prefill_tokens", "num_decode_tokens", 1.0),
    Schema("LLMServingSim", "arrival_time_ns", "input_toks", "output_toks", 1e-9),
)
# The further columns that any trace may have, by role.
OPTIONAL = {
    "blocks": ("hash_ids", "block_hash_ids"),
    "block_size": ("block_size",),
    "scope": (SCOPE,),
    "tokens": ("input_tok_ids", "prompt_token_ids"),
    "session": ("session_id", "conversation_id"),
    "delay": ("delay", "delay_ms"),
    "id": ("chat_id",),
    "parent": ("parent_chat_id",),
}
MAIN = ("time", "input", "output")
ROLES = (*MAIN, "new_input", *OPTIONAL)
_OTHER_WORDS = {"timestamp": "time", "arrival": "time", "prompt": "input", "hashids": "blocks", "sessionid": "session"}
EXAMPLE = "--trace-columns time=NAME,input=NAME,output=NAME"


def parse_columns(text: str) -> dict[str, str]:
    """The column of each role, from `time=ts,input=prompt,output=answer`, or from the three names in that order."""
    parts = [[word.strip() for word in part.split("=", 1)] for part in text.split(",")]
    if [len(part) for part in parts] == [1] * len(MAIN):
        parts = [[role, *part] for role, part in zip(MAIN, parts, strict=True)]
    if not all(len(part) == 2 and fold(part[1]) for part in parts):
        raise InputError(f"--trace-columns is {text!r:.80}. Write it as {EXAMPLE}.")
    columns = {_role(word): name for word, name in parts}
    if len(set(map(fold, columns.values()))) < len(parts) or {"input", "new_input"} <= columns.keys():
        raise InputError(f"--trace-columns is {text!r:.80}. Name each role and column once, and input or new_input.")
    return columns


def _role(word: str) -> str:
    stem = re.sub(r"(?<=put)(len|length|tokens)$", "", fold(word))
    if role := ({fold(role): role for role in ROLES} | _OTHER_WORDS).get(stem):
        return role
    raise unknown("role in --trace-columns", word, ROLES)


def known_names(given: Mapping[str, str]) -> list[str]:
    published = [getattr(schema, role) for schema in SCHEMAS for role in MAIN]
    return [*published, *(name for names in OPTIONAL.values() for name in names), *given.values()]


def schema_of(names: Collection[str], given: Mapping[str, str], path: Path) -> Schema:
    """The published schema that has these columns, with those that the user named in place of its own."""
    present = set(map(fold, names))
    for name in given.values():
        if fold(name) not in present:
            raise InputError(f"{path} has no column {name!r}, only {', '.join(names):.300}. Check --trace-columns.")

    def fits(schema: Schema) -> bool:
        is_marked = not schema.marks or bool(present & set(map(fold, schema.marks)))
        return is_marked and bool(present & {fold(schema.input), fold(schema.output)})

    schema = next(filter(fits, SCHEMAS), Schema("", "", "", ""))
    if "time" in given and fold(given["time"]) != fold(schema.time):
        schema = schema._replace(time=given["time"], clock_s=None)
    schema = schema._replace(
        input=given.get("input") or given.get("new_input", schema.input), output=given.get("output", schema.output)
    )
    if not (schema.input and schema.output):
        raise not_a_trace(path, f" It has {', '.join(names):.300}.")
    for name in (schema.input, schema.output):
        if fold(name) not in present:
            raise InputError(f"{path}: the column {name!r} is missing. Add it, or name another with {EXAMPLE}.")
    return schema


def not_a_trace(path: Path, found: str = "") -> InputError:
    published = ", ".join(schema.name for schema in SCHEMAS)
    return InputError(f"{path} is not a trace that moeplan knows ({published}).{found} Name its columns: {EXAMPLE}.")


def roles_of(schema: Schema, given: Mapping[str, str]) -> dict[str, str]:
    """The role of each column, by its folded name."""
    columns = {role: [given[role]] if role in given else names for role, names in OPTIONAL.items()}
    roles = {fold(name): role for role, names in columns.items() for name in names}
    return roles | {fold(name): role for role in MAIN if (name := getattr(schema, role))}


def names_a_trace(text: str) -> bool:
    """Whether the start of a file has the columns of a published trace."""
    folded = fold(text)
    published = (schema for schema in SCHEMAS if not schema.marks)
    return any(fold(schema.input) in folded and fold(schema.output) in folded for schema in published)
