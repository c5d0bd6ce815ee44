"""`validate`: from measurements to the model's error on them."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, SkipValidation

from costmodel.calibration.profile import Profile
from costmodel.errors import InputError
from costmodel.specs import Spec
from moeplan.api.arguments import Seed, checked, known_keywords
from moeplan.api.measurements import Measurements, read_measurements, sources
from moeplan.api.results import frame
from moeplan.api.rows import LAYOUT_OPTIONS, checked_layout
from moeplan.documents.profile import resolve_profile
from moeplan.documents.versions import Document
from moeplan.files.csv_output import csv_text
from moeplan.files.output import write_files
from moeplan.report import validation_report
from optimizer.progress import Progress, reporting
from studies.calibration import profiles, validation
from studies.calibration.data import Data
from studies.calibration.training import Trainer
from studies.calibration.validation import Accuracy, LeftOut

if TYPE_CHECKING:
    import polars as pl


class Pairs(Spec):
    """Counts of the pairs of rows that differ in one choice, and clearly in speed."""

    compared: int
    ranked_rightly: int
    sure: int  # pairs whose order the model calls at least 80% certain
    sure_and_right: int


class Validation(Document):
    format_version: Literal[1] = 1
    left_out: LeftOut | None
    group_rows: list[Accuracy] = Field(alias="groups")
    origin_rows: list[Accuracy] = Field(alias="origins")
    pairs: Pairs
    predictions: list[dict[str, Any]] = Field(alias="rows")
    remark: str  # how much of these rows the fit saw

    @property
    def groups(self) -> pl.DataFrame:
        return frame(self.group_rows)

    @property
    def origins(self) -> pl.DataFrame:
        return frame(self.origin_rows)

    @property
    def rows(self) -> pl.DataFrame:
        return frame(self.predictions)

    def save(self, out: str | Path) -> None:
        """Write validation.html and validation.csv into a folder, all or none."""
        files = {"validation.html": validation_report(self.predictions), "validation.csv": csv_text(self.predictions)}
        write_files(Path(out), "validate", files, self._inputs)

    def _brief(self) -> str:
        if not self.group_rows:
            return f"{self.pairs.compared:,} pairs"
        overall = self.group_rows[0]
        return f"{overall.rows:,} rows, median error {overall.median_error:.1%}"


@known_keywords(LAYOUT_OPTIONS)
@checked
def validate(
    measurements: SkipValidation[Measurements],
    *,
    leave_out: LeftOut | None = None,
    calibration: str | Path | Profile | None = None,
    seed: Seed = 0,
    progress: SkipValidation[Progress | None] = None,
    **layout: Any,
) -> Validation:
    """Compare predictions with a file, a frame or a list of them. The rest are the options of `moeplan validate`.

    `progress` is called with the fits that are done under `leave_out`, and their number.
    """
    if leave_out and calibration:
        raise InputError("--leave-out refits from scratch, so it has no use for --calibration. Drop one of them.")
    given = sources(measurements)
    data = Data(read_measurements(given, checked_layout(layout)))
    profile = resolve_profile(calibration)
    if leave_out:
        folds = validation.folds(data, leave_out, seed)
        fits = list(reporting(profiles.refits(Trainer(data), folds), folds.max() + 1, progress))
        if leave_out == "origin" and len(fits) > validation.FOLDS:
            fits = list(profiles.with_errors_of_others(data, fits))
        else:
            fits = [(rows, fit.replace(error_sizes=profile.error_sizes)) for rows, fit in fits]
        predicted = validation.cross_validate(data, fits)
    else:
        predicted = validation.with_profile(data, profile)
    pairs = predicted.ranked_pairs()
    sure = [right for chance, right in pairs if chance >= validation.SURE]
    result = Validation(
        left_out=leave_out,
        groups=predicted.accuracy(),
        origins=predicted.by_origin(data.first_of_row),
        pairs=Pairs(
            compared=len(pairs),
            ranked_rightly=sum(right for _, right in pairs),
            sure=len(sure),
            sure_and_right=sum(sure),
        ),
        rows=predicted.rows(),
        remark=_remark(data, profile, leave_out),
    )
    result._inputs = tuple(source for source in given if isinstance(source, Path))
    return result


def _remark(data: Data, profile: Profile, left_out: LeftOut | None) -> str:
    if left_out:
        return f"Each row was predicted by a fit that saw no row of its {left_out}."
    if seen := validation.rows_in_seen_settings(data, profile):
        return (
            f"The fit saw measurements of the same model, GPU, engine and phase as {seen:,} of these rows. "
            "For rows that it saw themselves, this is calibration, not validation; see --leave-out."
        )
    return "The fit saw no measurement with the same model, GPU, engine and phase."
