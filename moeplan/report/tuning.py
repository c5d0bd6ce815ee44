"""The charts of a tuned plan: its benchmarks on the predicted curves, and its interval after each."""

from moeplan.documents.plan import PlanDocument
from moeplan.documents.tuning_words import FIGURES, layout_text
from moeplan.report.colours import BLUE, GREY, INK, ORANGE
from moeplan.report.figures import Figure, Trace, axis, figure, label, trace
from studies.tune.benchmark import Benchmark, Figures
from studies.tune.record import Curve, TuningRecord

LOADS = {"batch_per_gpu": "Requests per GPU", "tokens_per_gpu": "Prompt tokens per GPU", "concurrency": "Streams"}


def standings_figure(record: TuningRecord) -> Figure:
    standings = record.standings
    names = [f"After benchmark {standing.after}" if standing.after else "The model alone" for standing in standings]
    hover = [
        label(
            f"{standing.tok_s:,.0f} tok/s ({standing.tok_s_low:,.0f} to {standing.tok_s_high:,.0f})",
            *standing.fleet.split("; "),
        )
        for standing in standings
    ]
    bars = {
        "array": [standing.tok_s_high - standing.tok_s for standing in standings],
        "arrayminus": [standing.tok_s - standing.tok_s_low for standing in standings],
        "symmetric": False,
    }
    look = {"mode": "lines+markers", "line": {"color": BLUE}, "marker": {"size": 9}, "error_y": bars}
    line = trace(names, [standing.tok_s for standing in standings], hover, **look)
    y = axis("Output of the fleet (tok/s)", rangemode="tozero", tickformat=",~r")
    return figure([line], axis(type="category"), y, height=320, showlegend=False)


def curve_figures(plan: PlanDocument, record: TuningRecord) -> list[tuple[str, Figure]]:
    """The chart of each benchmark's curve, with its title."""
    by_number = {benchmark.number: benchmark for benchmark in record.benchmarks}
    measured = [(by_number[curve.benchmark], curve) for curve in record.curves]
    return [
        (f"Benchmark {benchmark.number}: {layout_text(benchmark)}", _curve_figure(plan, benchmark, curve))
        for benchmark, curve in measured
    ]


def _curve_figure(plan: PlanDocument, benchmark: Benchmark, curve: Curve) -> Figure:
    name = next(name for name in FIGURES if any(getattr(run.measured, name) for run in benchmark.rows))

    def line(figures: list[Figures], title: str, **look: str) -> Trace:
        return trace(curve.loads, [getattr(point, name) for point in figures], mode="lines", name=title, line=look)

    def points(wild: bool, title: str, **look: str) -> list[Trace]:
        runs = [run for run in benchmark.rows if run.wild == wild]
        x = [run.columns.get(curve.field) for run in runs]
        y = [getattr(run.measured, name) for run in runs]
        return [trace(x, y, mode="markers", name=title, marker={"size": 10, **look})] if runs else []

    traces = [line(curve.before, "The model alone", color=GREY, dash="dash"), line(curve.after, "Tuned", color=BLUE)]
    traces += points(False, "Measured", color=INK) + points(True, "Wild", color=ORANGE, symbol="x")
    shapes = []
    slo_ms = 1e3 * plan.problem.tpot_s
    if name == "tpot_ms" and slo_ms < 3 * (curve.after[-1].tpot_ms or 0):
        across = {"xref": "paper", "x0": 0, "x1": 1, "y0": slo_ms, "y1": slo_ms}
        shapes.append({"type": "line", **across, "line": {"color": INK, "width": 1, "dash": "dot"}})
    y = axis(FIGURES[name], rangemode="tozero", tickformat=",~r")
    return figure(traces, axis(LOADS[curve.field], tickformat=",~r"), y, height=300, shapes=shapes)
