"""The answer of `schedule`, as schedule.json stores it; docs/reference/outputs.md defines the fields."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from costmodel.roles import Phase
from costmodel.specs import Spec
from moeplan.documents.versions import Document

if TYPE_CHECKING:
    import polars as pl


class WindowPool(Spec):
    phase: Phase
    instances: int
    gpus: int  # of one instance, as in a plan


class Window(Spec):
    start_s: float
    requests_per_s: float
    capacity_requests_per_s: float  # at full load
    headroom: float | None  # capacity over demand, less one; None without demand
    input_len: float
    output_len: float
    gpus: int  # the GPUs that serve requests
    gpu_hours: float  # with the starts that it needs, and the drains that begin with it
    pools: list[WindowPool]


class ScheduledPool(Spec):
    """One pool through the day. Its whole layout is in the plan."""

    phase: Phase
    layout: str
    gpus: int  # of one instance
    min_replicas: int
    max_replicas: int
    max_load: float
    starts: int
    drain_s: float
    gpu_hours: float


class ScheduleDocument(Document):
    format_version: Literal[1] = 1
    moeplan_version: str
    hours: float
    window_s: float
    peak_requests_per_s: float
    gpu_hours: float
    static_gpu_hours: float
    saving: float
    cost: float | None
    static_cost: float | None
    least_headroom: float
    attain: float | None  # without --attain, a share of the requests that an idle fleet serves in time
    start_minutes: float
    change_cost: float
    assumptions: list[str]
    extrapolations: list[str]
    pool_rows: list[ScheduledPool] = Field(alias="pools")
    window_rows: list[Window] = Field(alias="windows")

    @property
    def pools(self) -> pl.DataFrame:
        import polars as pl

        return pl.from_dicts([pool.model_dump() for pool in self.pool_rows])

    @property
    def windows(self) -> pl.DataFrame:
        import polars as pl

        return pl.from_dicts([window.model_dump() for window in self.window_rows], infer_schema_length=None)

    def _brief(self) -> str:
        hours = f"{self.gpu_hours:,.0f} GPU-hours against {self.static_gpu_hours:,.0f} static"
        return f"{len(self.window_rows):,} windows, {hours}"


def clock(seconds: float) -> str:
    """A time such as 06:10 or day 3 06:10; or for a Unix time, 2026-01-01 06:10 UTC."""
    if 1e9 < seconds < 1e10:
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"
    days, minutes = divmod(int(seconds // 60), 24 * 60)
    time = f"{minutes // 60:02}:{minutes % 60:02}"
    return f"day {days + 1} {time}" if days > 0 else time
