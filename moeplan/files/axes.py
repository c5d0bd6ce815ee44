"""Which axis of expert loads a name in a table speaks of: `moe_layer`, `expert_7`, `Step`."""

import re
from typing import Literal

from moeplan.files.text import fold

Axis = Literal["window", "layer", "expert", "rank"]

_WORDS: dict[Axis, str] = {
    "layer": "layer|lyr|block|l",
    "expert": "expert|exp|e",
    "window": "window|step|iteration|iter|pass|batch|sample|snapshot|interval|timestamp|timestep|time|date",
    "rank": "(?:ep|dp|tp)?rank|gpu|device",
}
_FILLER = "(?:moe|model|decoder|logical|routed|global|forward|decode|id|idx|index|no|nr|num|number|name)*"
_ANY = "|".join(_WORDS.values())
_NAMES = {  # a corner such as "layer/expert" names the rows first
    axis: re.compile(f"{_FILLER}(?:{words})s?{_FILLER}(?:(?:{_ANY})s?{_FILLER})?") for axis, words in _WORDS.items()
}
_NUMBERED = re.compile(r"([^\W\d_]*)[\W_]*(\d{1,18})(?:[.,]0+\b)?")


def axis_named(name: str) -> Axis | None:
    """Of a name without a number, such as `layer_id`."""
    return next((axis for axis, names in _NAMES.items() if names.fullmatch(fold(name))), None)


def numbers_in(name: str) -> list[tuple[Axis | None, int]]:
    """Each number, with the axis that the word before it names: `model.layers.3` has layer 3."""
    if re.fullmatch(r"\d(\.\d+)?e\+?0?\d", name, re.IGNORECASE):  # as numpy.savetxt writes it
        return [(None, round(float(name)))]
    return [(axis_named(word), int(digits)) for word, digits in _NUMBERED.findall(name)]


def pattern_of(name: str) -> str | None:
    """What numbered names of one kind share: `Expert 3` and `expert_12` have the same. None without a number."""
    return "#".join(map(fold, parts)) if len(parts := re.split(r"\d+", name)) > 1 else None
