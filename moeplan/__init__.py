"""Plans how to serve large Mixture-of-Experts models.

>>> plan = moeplan.optimize(moeplan.Problem(slo="20tps", gpus=226))

Names are imported when they are first used, so that the command line starts at once.
"""

import importlib
from typing import TYPE_CHECKING, Any

from moeplan.clashes import guard_imports
from moeplan.version import __version__

if TYPE_CHECKING:
    from costmodel.errors import Infeasible, InputError, InputWarning
    from moeplan.estimating import estimate
    from moeplan.optimizing import optimize
    from moeplan.placing import Placement, place
    from moeplan.plan import Plan, load_plan
    from moeplan.problem import Problem

__all__ = [
    "Infeasible",
    "InputError",
    "InputWarning",
    "Placement",
    "Plan",
    "Problem",
    "__version__",
    "estimate",
    "load_plan",
    "optimize",
    "place",
]

_HOMES = {
    "costmodel.errors": ("Infeasible", "InputError", "InputWarning"),
    "moeplan.estimating": ("estimate",),
    "moeplan.optimizing": ("optimize",),
    "moeplan.placing": ("Placement", "place"),
    "moeplan.plan": ("Plan", "load_plan"),
    "moeplan.problem": ("Problem",),
}

guard_imports()


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'moeplan' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
