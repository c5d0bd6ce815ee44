"""The figures of four published analyses beside ours, one module for each."""

from collections.abc import Callable

from costmodel.errors import unknown
from studies.reproductions import ceilings, deployment, ep_scale, hardware
from studies.reproductions.figures import Analysis, Reproduction

ANALYSES: dict[str, Callable[[], Analysis]] = {
    module.NAME: module.analysis for module in (ceilings, deployment, hardware, ep_scale)
}


def reproduce(name: str | None = None) -> Reproduction:
    """One analysis, or all of them."""
    if name is None:
        return Reproduction(analyses=[analysis() for analysis in ANALYSES.values()])
    if name.lower() not in ANALYSES:
        raise unknown("analysis", name, ANALYSES)
    return Reproduction(analyses=[ANALYSES[name.lower()]()])
