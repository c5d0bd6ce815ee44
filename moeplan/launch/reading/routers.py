"""What a router's lists of servers say of their roles and numbers."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from costmodel.roles import Phase
from moeplan.launch.reading.sources import Command, Sources

Listed = dict[Phase, list[str]]  # the addresses of each phase's servers
_FLAGS: dict[str, Phase] = {"--prefill": "prefill", "--decode": "decode", "--worker-urls": "aggregated"}
_SECTIONS: dict[str, Phase] = {"context_servers": "prefill", "generation_servers": "decode"}


def listed_by(router: Command, sources: Sources) -> Listed:
    words = [part for word in router.words for part in (word.split("=", 1) if word.startswith("-") else [word])]
    listed: Listed = {}
    for index, word in enumerate(words):
        values = list(takewhile(lambda value: not value.startswith("-"), words[index + 1 :]))
        if word in _FLAGS:  # an address may be followed by its bootstrap port
            addresses = values[:1] + [value for value in values[1:] if ":" in value]
            listed.setdefault(_FLAGS[word], []).extend(addresses)
        elif word in ("-c", "--config", "--config_file") and values:
            source = sources.find(values[0], router.context, router.written)
            if source:
                listed |= listed_in(source.table())
    return listed


def listed_in(config: dict[str, Any]) -> Listed:
    """The servers that the config of TensorRT-LLM's router lists."""
    sections = {phase: config[key] for key, phase in _SECTIONS.items() if isinstance(config.get(key), dict)}
    return {
        phase: list(map(str, section["urls"]))
        for phase, section in sections.items()
        if isinstance(section.get("urls"), list)
    }


def roles_on(port: int | None, routers: list[Listed]) -> Iterator[Phase]:
    for listed in routers:
        for phase, addresses in listed.items():
            if any(re.search(rf":{port}(/|$)", address) for address in addresses):
                yield phase
