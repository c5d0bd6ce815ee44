"""The instances that the analyses describe, as the cost model scores them."""

from collections.abc import Sequence
from typing import Any

from costmodel import catalog
from costmodel.calibration.profile import Centre
from costmodel.deployment import as_run
from costmodel.roles import Phase
from costmodel.serving import Estimates, estimate
from costmodel.system import System
from studies.points import Point, batches


def preset(model: str, gpu: str, engine: str, phase: Phase, **dtypes: Any) -> System:
    """A system from the presets. The analyses describe tuned clusters, so it is not slowed to an ordinary one."""
    profile = catalog.profile()
    tuned = profile.replace(centre=Centre(caution=profile.centre.caution))
    return System(catalog.model(model), catalog.gpu(gpu), catalog.engine(engine), phase, tuned, **dtypes)


def v3(phase: Phase, gpu: str = "h800", **dtypes: Any) -> System:
    """DeepSeek-V3 on DeepSeek's own system."""
    return preset("deepseek-v3", gpu, "deepseek", phase, **dtypes)


def predict(system: System, variants: Sequence[dict[str, Any]] = ({},), /, **columns: Any) -> Estimates:
    """What `moeplan estimate` gives for these columns: one candidate for each variant of them."""
    shared = {name: getattr(system, name) for name in ("model", "gpu", "engine", "phase", "kv_dtype")}
    (batch,) = batches([Point(**shared, **columns, **variant) for variant in variants], system.profile)
    return estimate(batch.system, as_run(batch.system, batch.instances))
