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
    from moeplan.api.auditing.audit import audit
    from moeplan.api.auditing.outcome import Audit
    from moeplan.api.calibrate import Calibration, calibrate
    from moeplan.api.compare import compare
    from moeplan.api.comparison import Comparison
    from moeplan.api.estimate import estimate
    from moeplan.api.export import Export, export
    from moeplan.api.optimize import optimize
    from moeplan.api.pick import pick
    from moeplan.api.place import place
    from moeplan.api.plan import Plan, load_plan
    from moeplan.api.replay import Replay, replay
    from moeplan.api.schedule import Schedule, schedule
    from moeplan.api.tuning.loop import tune
    from moeplan.api.tuning.outcome import Tuning
    from moeplan.api.validate import Validation, validate
    from moeplan.documents.placement import Placement
    from moeplan.documents.problem import Problem

__all__ = ["Infeasible", "InputError", "InputWarning", "Problem", "__version__", "load_plan"]
__all__ += ["calibrate", "compare", "estimate", "export", "optimize", "pick", "place", "replay"]
__all__ += ["audit", "schedule", "tune", "validate"]
__all__ += ["Audit", "Calibration", "Comparison", "Export", "Placement", "Plan", "Replay", "Schedule"]
__all__ += ["Tuning", "Validation"]
_HOMES = {
    "costmodel.errors": ("Infeasible", "InputError", "InputWarning"),
    "moeplan.api.auditing.audit": ("audit",),
    "moeplan.api.auditing.outcome": ("Audit",),
    "moeplan.api.calibrate": ("Calibration", "calibrate"),
    "moeplan.api.compare": ("compare",),
    "moeplan.api.comparison": ("Comparison",),
    "moeplan.api.estimate": ("estimate",),
    "moeplan.api.export": ("Export", "export"),
    "moeplan.api.optimize": ("optimize",),
    "moeplan.api.pick": ("pick",),
    "moeplan.api.place": ("place",),
    "moeplan.api.plan": ("Plan", "load_plan"),
    "moeplan.api.replay": ("Replay", "replay"),
    "moeplan.api.schedule": ("Schedule", "schedule"),
    "moeplan.api.tuning.loop": ("tune",),
    "moeplan.api.tuning.outcome": ("Tuning",),
    "moeplan.api.validate": ("Validation", "validate"),
    "moeplan.documents.placement": ("Placement",),
    "moeplan.documents.problem": ("Problem",),
}

guard_imports()


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'moeplan' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
