"""The tag that an exported benchmark has its client copy into each result, to say what was measured."""

import re
from typing import Literal, NamedTuple, Self, cast

Scope = Literal["warm-up", "instance", "fleet"]  # instance: one of each pool
FORM = re.compile(r"moeplan:(warm-up|instance|fleet):clients=([1-9]\d{0,3}):hit=(0\.\d+):run=\d+")


class Tag(NamedTuple):
    scope: Scope
    clients: int  # processes that shared the run, each with a result of its own
    hit: float  # the share of the prompts' tokens that should have been cached

    @property
    def text(self) -> str:
        """The script adds a number that is new for each run."""
        return f"moeplan:{self.scope}:clients={self.clients}:hit={min(self.hit, 0.9999):.4f}:run="

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """None for a tag of the user's own."""
        match = FORM.fullmatch(text)
        return cls(cast(Scope, match[1]), int(match[2]), float(match[3])) if match else None
