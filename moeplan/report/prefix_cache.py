"""The chart of the hit rate against the prefix cache's capacity."""

from moeplan.report.colours import BLUE
from moeplan.report.figures import PLAN_MARKER, Figure, axis, figure, trace
from studies.prefix_cache import PrefixCache


def hits_figure(cache: PrefixCache) -> Figure:
    widest = 1.1 * max(cache.capacity_gib, cache.curve[-1][0])
    sizes, hits = zip(*cache.curve, (widest, cache.ceiling), strict=True)
    hover = [f"{hit:.1%} with {gib:,.0f} GiB" for gib, hit in zip(sizes, hits, strict=True)]
    curve = trace(sizes, hits, hover, mode="lines", line={"color": BLUE})
    star_hover = [f"The plan: {cache.hit:.1%} with {cache.capacity_gib:,.0f} GiB"]
    star = trace([cache.capacity_gib], [cache.hit], star_hover, mode="markers", marker=PLAN_MARKER, cliponaxis=False)
    x = axis("Capacity of the fleet, GiB", range=[0, widest], tickformat=",~r")
    y = axis("Prompt tokens cached", rangemode="tozero", tickformat=".0%")
    return figure([curve, star], x, y, height=320, showlegend=False)
