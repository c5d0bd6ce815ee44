"""The parts of a page. A plain string is always escaped; only Markup passes as HTML."""

import json
from collections.abc import Iterable, Sequence
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from markupsafe import Markup

from moeplan.report.figures import Figure
from moeplan.version import __version__

PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:">
<title>{title}</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
<main>
<header><p class="brand">moeplan {version}</p><h1>{title}</h1><p class="note">{subtitle}</p></header>
{body}
</main>
"""


def page(title: str, subtitle: str, *parts: Markup) -> str:
    own = files(__package__)
    style = Markup(own.joinpath("page.css").read_text("utf-8"))
    text = Markup(PAGE).format(title=title, subtitle=subtitle, body=joined(parts), style=style, version=__version__)
    draw = own.joinpath("page.js").read_text("utf-8")
    return f"{text}<script>{_plotly_js()}</script>\n<script>{draw}</script>\n</body>\n</html>\n"


def _plotly_js() -> str:
    """Read from the package's folder, since importing plotly takes longer than drawing a report."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("reports need plotly: pip install plotly", name="plotly")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes().decode()


def joined(parts: Iterable[str]) -> Markup:
    return Markup("\n").join(parts)


def tag(name: str, *content: str, style: str = "") -> Markup:
    """`style` is a class of page.css."""
    attribute = Markup(' class="{}"').format(style) if style else ""
    return Markup("<{0}{1}>{2}</{0}>").format(name, attribute, joined(content))


def section(title: str, *content: Markup) -> Markup:
    return tag("section", tag("h2", title), *content)


def note(text: str) -> Markup:
    return tag("p", text, style="note")


def bullets(lines: Iterable[str]) -> Markup:
    return tag("ul", *(tag("li", line) for line in lines))


def columns(*content: Markup) -> Markup:
    return tag("div", *content, style="columns")


def tiles(figures: Iterable[tuple[str, str, str]]) -> Markup:
    """Each is a name, a figure and a remark."""
    cells = (tag("div", tag("span", name), tag("strong", value), tag("span", more)) for name, value, more in figures)
    return tag("div", *cells, style="tiles")


def table(rows: Sequence[Sequence[str]], words: Sequence[int] = (0,)) -> Markup:
    """The first row is the header. The columns in `words` are flush left, the rest flush right."""

    def row(name: str, cells: Sequence[str]) -> Markup:
        return tag("tr", *(tag(name, cell, style="words" * (i in words)) for i, cell in enumerate(cells)))

    body = tag("tbody", *(row("td", cells) for cells in rows[1:]))
    return tag("div", tag("table", tag("thead", row("th", rows[0])), body), style="scrolls")


def chart(figure: Figure, title: str = "", caption: str = "") -> Markup:
    """The figure travels in an attribute, where escaping is HTML's own, and page.js draws it."""
    data = Markup("<div class='chart' data-figure=\"{}\"></div>").format(
        json.dumps(figure, separators=(",", ":"), allow_nan=False)
    )
    return tag("figure", *[tag("h3", title)] * bool(title), data, *[tag("figcaption", caption)] * bool(caption))
