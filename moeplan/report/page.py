"""Fills in the templates, which escape every value."""

import json
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template

from moeplan.version import __version__

FOLDER = Path(__file__).with_name("templates")
# A template is usually used once, and compiles faster without the optimizer.
TEMPLATES = Environment(
    loader=FileSystemLoader(FOLDER), autoescape=True, undefined=StrictUndefined, trim_blocks=True, optimized=False
)
TEMPLATES.keep_trailing_newline = True
TEMPLATES.filters.update(fmt=format, json=partial(json.dumps, separators=(",", ":"), allow_nan=False))


def render(template: str | Template, **values: Any) -> str:
    return TEMPLATES.get_template(template).render(values, version=__version__, assets=_assets())


def _assets() -> dict[str, str]:
    """plotly.js is read from the package's folder, since importing plotly takes longer than drawing a report."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("reports need plotly: pip install plotly", name="plotly")
    paths = FOLDER / "page.css", FOLDER / "page.js", Path(spec.origin).parent / "package_data" / "plotly.min.js"
    return {path.name: path.read_bytes().decode() for path in paths}
