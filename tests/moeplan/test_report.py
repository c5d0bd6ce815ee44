import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from costmodel import catalog
from moeplan import Problem, load_plan, optimize
from moeplan.documents.purchase import Purchase
from moeplan.documents.wording import pool_text
from moeplan.report import comparison_report, plan_report, validation_report

HOSTILE = """</script><img src=x onerror="window.hit=1"><a href='x'>link</a><b>%{x}</b> {0} &amp; $a$"""
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
NARROWEST_PLOT = """Math.min(...[...document.querySelectorAll(".chart")].map(
    (chart) => chart.querySelector(".nsewdrag").width.baseVal.value / chart.clientWidth))"""
ROWS = [
    {"id": "a", "group": "wide", "measured": 100.0, "predicted": 110.0, "unit": "ms"},
    {"id": "b", "group": "wide", "measured": 20.0, "predicted": 14.0, "unit": "ms"},
    {"id": HOSTILE, "group": HOSTILE, "measured": 900.0, "predicted": 1000.0, "unit": "tok/s/GPU"},
]


@pytest.fixture(scope="module")
def plan():
    return optimize(Problem(slo="20tps", gpus=96, max_instance_gpus=32, mode="disaggregated", price=2))


@pytest.fixture(scope="module")
def hostile_plan():
    """Aggregated, on one GPU."""
    model = catalog.model("qwen3-30b-a3b").replace(name=HOSTILE)
    gpu = catalog.gpu("h100").replace(name=HOSTILE)
    return optimize(Problem(slo="20tps", gpus=1, model=model, gpu=gpu))


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, and checks that it drew every chart, complained of nothing, fetched nothing and ran no name."""
    tab = browser.new_page(viewport={"width": 1280, "height": 1000})
    complaints = []
    requests = []
    tab.set_default_timeout(15_000)
    tab.on("console", lambda message: complaints.append(message.text))
    tab.on("pageerror", lambda error: complaints.append(error))
    tab.on("request", lambda request: requests.append(request.url))
    path = tmp_path / "report.html"

    def open_page(html, charts):
        path.write_text(html, encoding="utf-8")
        tab.goto(path.as_uri())
        tab.wait_for_selector("body.drawn")
        assert tab.locator(".chart").count() == tab.locator(".chart:has(.point)").count() == charts
        assert tab.evaluate(NARROWEST_PLOT) > 0.6
        return tab

    yield open_page
    assert complaints == []
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [path.as_uri()]
    assert tab.evaluate("window.hit") is None
    assert tab.locator("main img, svg a").count() == 0
    tab.close()


def hovered(tab, point):
    point.scroll_into_view_if_needed()
    box = point.bounding_box()
    tab.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    return tab.locator(".hovertext").text_content()


def test_a_plans_page_draws_everything_and_hover_shows_the_configuration(plan, show):
    tab = show(plan_report(plan), charts=1 + sum(4 + (pool.ep > 1) for pool in plan.pools))
    text = tab.locator("main").text_content()
    front = tab.locator(".chart").first
    expected = [f"{plan.tok_s:,.0f}", f"{plan.cost_per_million_tokens:.3f}", "SLO: 20 tok/s", *plan.assumptions]
    expected += [other.name for other in (*plan.explanation.choices, *plan.explanation.upgrades)]
    assert [phrase for phrase in expected if phrase not in text] == []

    assert front.locator(".scatterlayer .point").count() == len(plan.points) + 1
    label = hovered(tab, front.locator(".scatterlayer .point").first)
    assert f"{plan.points[0].tok_s:,.0f} tok/s" in label
    assert all(f"{pool.phase} {pool.instances} x {pool_text(pool)}" in label for pool in plan.points[0].pools)


def test_no_toolbar_covers_a_legend(plan, show):
    tab = show(plan_report(plan), charts=1 + sum(4 + (pool.ep > 1) for pool in plan.pools))
    charts = tab.locator(".chart:has(.legend)").all()
    assert charts
    for chart in charts:
        legend, toolbar = (chart.locator(part).first.bounding_box() for part in (".legend", ".modebar"))
        assert legend["x"] + legend["width"] <= toolbar["x"]


def test_a_single_point_of_failure_stands_out(plan, hostile_plan):
    assert "Single point of failure" in plan_report(hostile_plan)
    assert "Single point of failure" not in plan_report(plan.replace(node_loss=plan.node_loss.replace(share=0.5)))


def test_the_page_rounds_a_speed_down_as_the_terminal_does(plan):
    page = plan_report(plan.replace(tok_s_per_user=71.46))
    assert ">71.4<" in page
    assert ">71.5<" not in page


def test_names_stay_text_in_a_plans_page(hostile_plan, show):
    tab = show(plan_report(hostile_plan), charts=6)
    assert tab.locator("h1").text_content().count(HOSTILE) == 2
    assert HOSTILE in tab.title()


def test_a_comparison_ranks_the_plans_and_draws_each_front(plan, hostile_plan, show):
    tab = show(comparison_report([plan, hostile_plan], ["h800", HOSTILE], [None, 0.7]), charts=1)
    assert tab.locator("tbody td:nth-child(12)").all_text_contents() == ["–", "70%"]
    assert tab.locator("tbody td:nth-child(2)").all_text_contents() == ["h800", HOSTILE]
    shortlists = ["peak", "dependable (plan)", "peak, dependable (plan)"]
    assert tab.locator("tbody th:nth-child(2)").all_text_contents() == shortlists
    cost = Purchase.of(plan).cost_per_million_tokens
    assert tab.locator("tbody td:nth-child(10)").all_text_contents() == [f"{cost:.3f}", "–"]
    assert tab.locator(".legendtext").all_text_contents() == ["h800", HOSTILE]
    assert HOSTILE in hovered(tab, tab.locator(".scatterlayer .point").last)


def test_a_validation_has_a_chart_for_each_unit_and_the_errors_of_each_group(show):
    tab = show(validation_report([*ROWS, ROWS[0] | {"measured": 0.0}]), charts=2)
    wide = tab.locator("tbody tr").last.locator("td").all_text_contents()
    assert wide == ["wide", "ms", "2", "20.0%", "20.0%", "-10.0%", "50%"]
    assert "Left out for want of two positive values: 1." in tab.locator("header").text_content()
    assert hovered(tab, tab.locator(".scatterlayer .point").last).count(HOSTILE) == 2


def test_a_validation_of_nothing_is_still_a_page():
    assert "Rows drawn: 0." in validation_report([])


def test_report_draws_the_same_bytes_from_plan_json_alone_and_keeps_the_other_files(plan, cli):
    plan.save("out")
    files = {path: path.read_bytes() for path in Path("out").glob("[!.]*")}
    Path("out/report.html").unlink()
    cli("report", "out")
    assert {path: path.read_bytes() for path in Path("out").glob("[!.]*")} == files

    shutil.copy("out/plan.json", "alone.json")
    printed = json.loads(cli("report", "alone.json", "--out", "there", "--json").stdout)
    assert Path(printed["report"]).read_bytes() == files[Path("out/report.html")]
    assert load_plan("alone.json").explanation == plan.explanation


def test_report_refuses_what_is_no_plan(cli):
    Path("other.json").write_text("{}")
    assert "plan.json" in cli("report", "other.json", status=2).output
    assert "missing.json" in cli("report", "missing.json", status=2).output
    assert not Path("report.html").exists()


def test_drawing_imports_neither_plotly_nor_polars():
    code = "import sys, moeplan.report as r; r.validation_report([]); assert not {'plotly', 'polars'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("command", [[], ["optimize"], ["export"], ["report"]])
def test_help_does_not_import_jinja(command):
    code = "import sys, moeplan.cli as c; c.main(standalone_mode=False); sys.exit('jinja2' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, *command, "--help"], check=True, capture_output=True)
