"""The tag that an exported benchmark has its client copy into each result, to say what was measured."""

import re
from typing import Literal, NamedTuple, Self, cast

Scope = Literal["warm-up", "instance", "fleet", "alone"]  # instance: one of each pool; alone: one, for `tune`
FORM = re.compile(
    r"moeplan:(warm-up|instance|fleet|alone):clients=([1-9]\d{0,3}):hit=(0\.\d+)"
    r"(?::layout=([0-9a-f]+):prompts=(\d{1,12}))?:run=\d+"
)


class Tag(NamedTuple):
    scope: Scope
    clients: int  # processes that shared the run, each with a result of its own
    hit: float  # the share of the prompts' tokens that should have been cached
    layout: str = ""  # a digest of the instance that was to run alone
    prompts: int = 0  # the number that all its clients were to send

    @property
    def text(self) -> str:
        """The tag as text. The script appends a number that is new for each run."""
        alone = f":layout={self.layout}:prompts={self.prompts}" if self.layout else ""
        return f"moeplan:{self.scope}:clients={self.clients}:hit={min(self.hit, 0.9999):.4f}{alone}:run="

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """The tag in a text, or None if the text is a tag that the user wrote."""
        match = FORM.fullmatch(text)
        if not match:
            return None
        return cls(cast(Scope, match[1]), int(match[2]), float(match[3]), match[4] or "", int(match[5] or 0))
