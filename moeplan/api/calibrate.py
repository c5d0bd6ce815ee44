"""`calibrate`: from measurements to a profile that has learnt from them."""

import warnings
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr, SkipValidation

from costmodel.calibration.profile import Profile
from costmodel.errors import InputError, InputWarning
from costmodel.roles import ROLES, Phase
from moeplan.api.arguments import Seed, checked, known_keywords
from moeplan.api.measurements import Measurements, read_measurements, sources
from moeplan.api.plan import Plan, as_plan
from moeplan.api.rows import LAYOUT_OPTIONS, checked_layout
from moeplan.documents.profile import resolve_profile
from moeplan.documents.versions import Document
from moeplan.files.output import write_files
from optimizer.progress import Progress
from studies.calibration import profiles
from studies.calibration.data import Data
from studies.calibration.surprise import refuse_impossible, surprise
from studies.calibration.validation import with_profile


class Calibration(Profile, Document):
    """Give it to any function as `calibration`."""

    _rows: int = PrivateAttr()
    _errors: tuple[float, float] = PrivateAttr()  # the median error on those rows, before and after the fit
    _surprise: str | None = PrivateAttr()
    _moved: dict[tuple[str, str], list[Phase]] = PrivateAttr()  # the measured phases, by GPU and engine

    def save(self, out: str | Path) -> None:
        """Write calibration.json into a folder."""
        write_files(Path(out), "calibrate", {"calibration.json": self.to_json()}, self._inputs)

    def _brief(self) -> str:
        before, after = self._errors
        return f"{self._rows:,} rows, median error {before:.1%} before and {after:.1%} after"


@known_keywords(LAYOUT_OPTIONS)
@checked
def calibrate(
    measurements: SkipValidation[Measurements],
    *,
    plan: SkipValidation[Plan | str | Path | None] = None,
    calibration: str | Path | Profile | None = None,
    from_scratch: bool = False,
    seed: Seed = 0,
    progress: SkipValidation[Progress | None] = None,
    **layout: Any,
) -> Calibration:
    """Fit the model to a file, a frame or a list of them. The rest are the options of `moeplan calibrate`.

    `progress` is called with the fits that are done under `from_scratch`, and their number.
    """
    if from_scratch and calibration:
        raise InputError("--from-scratch starts from no profile. Drop it, or --calibration.")
    given = sources(measurements)
    layout = checked_layout(layout)
    planned = None if plan is None else as_plan(plan)
    if planned and layout:
        raise InputError(f"--plan gives the layout, so drop --{next(iter(layout)).replace('_', '-')}.")
    data = Data(read_measurements(given, layout, planned))
    base = planned.problem.profile() if planned and not calibration else resolve_profile(calibration)
    before = with_profile(data, base)
    refuse_impossible(before)
    profile = profiles.from_scratch(data, seed, progress) if from_scratch else profiles.calibrate(data, base)

    result = Calibration(**dict(profile))
    after = with_profile(data, profile)
    result._rows = len(data.rows)
    result._errors = before.accuracy()[0].median_error, after.accuracy()[0].median_error
    result._surprise = surprise(before)
    if result._surprise:
        warnings.warn(result._surprise, InputWarning, stacklevel=2)
    result._moved = _moved(data)
    result._inputs = tuple(Path(source) for source in (*given, calibration) if isinstance(source, str | Path))
    return result


def _moved(data: Data) -> dict[tuple[str, str], list[Phase]]:
    seen = [((point.gpu.name, point.engine.name), point.role.decodes) for point in data.probes]
    return {
        gpu_and_engine: [role.phase for role in ROLES.values() if (gpu_and_engine, role.decodes) in seen]
        for gpu_and_engine, _ in seen
    }
