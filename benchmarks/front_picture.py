"""Draws docs/front.png: the front of `moeplan optimize --slo 20tps --gpus 226`, as its report shows it.

Needs Playwright, and Chromium on PATH: python benchmarks/front_picture.py [PICTURE]
"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

import moeplan
from moeplan.documents.wording import fleet_text, headline
from moeplan.report.fronts import front_figure
from moeplan.report.page import TEMPLATES, render

PICTURE = Path(__file__).parents[1] / "docs" / "front.png"
PAGE = """{% extends "page.html" %}
{% block body %}<section><h2>{{ title }}</h2><p class="note">{{ chosen }}</p>{{ chart(front) }}</section>{% endblock %}
"""


def main(picture: Path) -> None:
    chromium = shutil.which("chromium") or sys.exit("Put chromium on PATH.")
    plan = moeplan.optimize(moeplan.Problem(slo="20tps", gpus=226))
    chosen = f"Predicted, on synthetic expert loads: {plan.tok_s:,.0f} tok/s from {fleet_text(plan.pools)}."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        tab = browser.new_page(viewport={"width": 940, "height": 800}, device_scale_factor=2)
        tab.set_content(
            render(TEMPLATES.from_string(PAGE), title=headline(plan), chosen=chosen, front=front_figure(plan))
        )
        tab.locator("body.drawn section").screenshot(path=picture)
    print(f"Wrote {picture}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else PICTURE)
