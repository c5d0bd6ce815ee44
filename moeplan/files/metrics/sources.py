"""Reads what `--metrics` names: saved scrapes, folders of them, and URLs."""

import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from costmodel.errors import InputError, unknown
from costmodel.roles import ROLES, Phase
from moeplan.files.metrics.pages import NoMetrics, Page, parse_page
from moeplan.files.metrics.targets import listed
from moeplan.files.metrics.web import Address
from moeplan.files.text import read_text

PAUSE_S = 5.0  # between the two scrapes of a URL


@dataclass(frozen=True, eq=False)
class Reading:
    name: str
    page: Page
    role: Phase | None
    origin: Path | Address


def parse_role(text: str) -> Phase:
    if text.lower() not in ROLES:
        raise unknown("role", text, ["prefill", "decode"])
    return ROLES[text.lower()].phase


def read_sources(sources: Sequence[str], notes: list[str]) -> list[Reading]:
    roles: dict[Path | Address, Phase | None] = {}
    for text in sources:
        role, origin = _parse_source(text)
        if roles.setdefault(origin, role) != role:
            raise InputError(f"{origin if isinstance(origin, Path) else origin.host} has two roles. Give it once.")
    readings: dict[Path, Reading] = {}
    for origin, role in roles.items():
        if isinstance(origin, Path):
            for path, page in _saved_pages(origin, notes).items():
                if role or path.resolve() not in readings:
                    readings[path.resolve()] = Reading(str(path), page, role, path)
    if cut := [reading.name for reading in readings.values() if reading.page.may_be_cut]:
        notes.append(f"The last line of {listed(cut)} has no end. If the scrape was cut short, figures are wrong.")
    addresses = [origin for origin in roles if isinstance(origin, Address)]
    with ThreadPoolExecutor(32) as threads:
        scraped = zip(addresses, threads.map(_scrape_twice, addresses), strict=True)
        live = [Reading(address.host, page, roles[address], address) for address, pages in scraped for page in pages]
    return [*readings.values(), *live]


def _parse_source(text: str) -> tuple[Phase | None, Path | Address]:
    role = None
    match = re.fullmatch(r"([A-Za-z]+)=(.*)", text, re.DOTALL)
    if match and not os.path.lexists(text):
        role = parse_role(match[1])
        text = match[2]
    if not text:
        raise InputError("--metrics is empty. Give a saved scrape, or the URL of an engine's metrics.")
    if not os.path.lexists(text) and re.search(r":/|@|\?|^[^/]*:\d+(/|$)", text):
        return role, Address.parse(text, "--metrics")
    return role, Path(text).expanduser() if text.startswith("~/") else Path(text)


def _saved_pages(path: Path, notes: list[str]) -> dict[Path, Page]:
    if not os.path.isdir(path):  # noqa: PTH112  # Path's raises for a name that is too long
        return {path: parse_page(read_text(path), str(path))}
    pages = {}
    others = []
    for file in sorted(path.rglob("*")):
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts):
            try:
                pages[file] = parse_page(_text_or_nothing(file), str(file))
            except NoMetrics:
                others.append(file.name)
    if not pages:
        raise InputError(f"{path} holds no scrape of an engine's metrics. Save one: curl -o FILE URL")
    if others:
        notes.append(f"Left out of {path}, as no engine metrics could be read from them: {listed(others)}.")
    return pages


def _text_or_nothing(path: Path) -> str:
    try:
        return read_text(path)
    except InputError:
        return ""


def _scrape_twice(address: Address) -> list[Page]:
    pages = []
    for pause_s in (0, PAUSE_S):
        time.sleep(pause_s)
        asked_s = time.time()
        text = address.get(address.parts.path if address.parts.path.strip("/") else "/metrics")
        pages.append(parse_page(text, f"the answer of {address.host}"))
        pages[-1].time_s = asked_s
    return pages
