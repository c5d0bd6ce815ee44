"""Unfitted figures are pinned to their digits. Fitted ones get the room that a refit needs."""

import json
import statistics

import pytest
from pytest import approx

from costmodel import catalog
from optimizer.placement import Topology
from optimizer.placer import Placer
from studies.reproductions import ANALYSES, hardware, reproduce
from studies.reproductions.instances import predict, preset


@pytest.fixture(scope="module")
def result():
    return reproduce()


@pytest.fixture(scope="module")
def section(result):
    """The figures of the one section whose title starts so."""

    def find(title):
        (found,) = (s for a in result.analyses for s in a.sections if s.title.startswith(title))
        return {figure.name: figure for figure in found.figures}

    return find


def ours(figures):
    return [figure.ours for figure in figures.values()]


def test_exact_figures_differ_only_by_the_sources_rounding(result):
    gaps = result.gaps("exact")
    assert max(gaps) < 0.03
    assert statistics.median(gaps) < 0.002


def test_only_fitted_figures_move_with_the_coefficients(result, monkeypatch):
    slower = catalog.profile().replace(coefficients={"all": 1.3, "drift": 2.0})
    monkeypatch.setattr(catalog, "profile", lambda: slower)
    moved = {a.basis for a, b in zip(result.figures, reproduce().figures, strict=True) if a.ours != approx(b.ours)}
    assert moved == {"predicted", "calibrated"}


def test_slips_are_corrected(result):
    slipped = {figure.published: figure.ours for figure in result.figures if figure.slip}
    right = {8500: 8018, 12_800: 12_027, 1392: 1374.4, 88: 94, 175: 188, 414: 404, 50: 49.2}
    right |= {10_900: 10_900 / 1.024**3, 21_524: 21_524 * 12_341 / 10_950}
    assert slipped == approx(right, rel=0.002)


def test_memory_ceilings_are_stricter_than_the_sources(section):
    short, long, holding, reading = section("Memory ceiling").values()
    assert -0.4 < short.gap < long.gap < 0
    assert holding.ours == 11
    assert 31 < reading.ours <= 64


@pytest.mark.parametrize(
    ("hidden", "bytes_per_s", "layer_us", "tpot_ms"),
    [(7000, 50e9, 120.96, 14.76), (7000, 900e9, 6.72, 0.82), (7168, 50e9, 123.9, 15.11), (7168, 900e9, 6.88, 0.84)],
)
def test_all_to_all_bound(hidden, bytes_per_s, layer_us, tpot_ms):
    layer_s, step_s = hardware.wire_bound_s(catalog.model("deepseek-v3").replace(hidden=hidden), bytes_per_s)
    assert (layer_s * 1e6, step_s * 1e3) == approx((layer_us, tpot_ms), rel=0.0006)


def test_mtp_gains_less_than_it_accepts_and_least_in_a_large_batch(section):
    low, high, small_batch, large_batch = ours(section("MTP"))
    assert (low, high) == approx((1.8, 1.9))
    assert 1 < large_batch < small_batch < 1.85
    assert small_batch == approx(1.8, rel=0.15)


@pytest.mark.parametrize("title", ["Prefill µs", "Decode µs"])
def test_operator_times(section, title):
    gaps = [figure.gap for figure in section(title).values()]
    assert statistics.median(map(abs, gaps)) < 0.35
    assert all(0.5 < 1 + gap < 2 for gap in gaps)


def test_overlapped_prefill_transfers_take_as_long_as_in_deepseeks_trace(section):
    assert [section("Prefill µs")[name].gap for name in ("dispatch", "combine")] == approx([0, 0], abs=0.1)


def test_figures_that_the_planner_does_not_compute_are_marked(cli, section):
    assert not any(figure.planner for figure in section("Network ceiling").values())
    assert all(figure.planner for figure in section("Decode GFLOPs").values())
    assert "9 copies in 61 layers, FP8 combine*" in cli("reproduce", "ceilings").stdout


def test_pass_and_step(section):
    assert section("A prefill pass")["Pass, ms"].ours == approx(2118, rel=0.15)
    assert section("A prefill pass")["Throughput, tok/s per GPU"].ours == approx(7735, rel=0.15)
    assert section("A decode step")["Step, ms"].ours == approx(49.2, rel=0.3)
    assert section("A decode step")["Throughput, tok/s per GPU"].ours == approx(2560, rel=0.25)


def test_fleet_at_the_published_rates(section):
    assert ours(section("The fleet")) == approx([4989, 95.6, 131.4, 24, 7, 1072, 1680], rel=0.002)
    assert ours(section("What 226 GPUs")) == [2, 1, 18]


def test_fleet_at_our_rates(section):
    prefill, decode, idle, tok_s = ours(section("The same fleet"))
    assert 32 * prefill + 144 * decode + idle == 1814
    assert 12 <= prefill <= 24
    assert tok_s == approx(1850, rel=0.25)


def test_decode_crosses_the_reuse_threshold(section):
    h20, b200, h100 = ours(section("Weight reuse"))[-3:]
    assert (h20, b200, h100) == approx((9, 38, 74), abs=0.7)


@pytest.mark.parametrize("link", ["NVLink", "a NIC"])
def test_bottleneck_map(section, link):
    assert [figure.gap for figure in section(f"Bottleneck map over {link}").values()] == [0] * 7


def test_imbalance(section):
    hot8, hot64, ep2, ep4, ep64 = ours(section("Imbalance"))
    assert (hot8, hot64) == approx((1.19, 2.5), abs=0.005)
    assert [ep2 - 1, ep4 - 1, ep64 - 1] == approx([0.045, 0.074, 0.09], rel=0.5)


def test_imbalance_without_a_balancer():
    """Reported as 2.0 to 2.9, for a decode that runs at EP64 to EP128. Our loads are synthetic."""
    placer = Placer.synthetic(preset("deepseek-v4.1-flash", "gb200", "deepinfer", "decode").model)
    assert [placer.in_order(Topology(ep, 0)).imbalance for ep in (64, 128)] == approx([2.0, 2.9], rel=0.25)


def test_decode_curves(section):
    figures = list(section("DeepInfer's decode").values())
    assert [figure.basis for figure in figures] == ["calibrated"] * 12  # the fit saw EP64, a sibling of EP8
    assert max(abs(figure.gap) for figure in figures) < 0.25
    assert statistics.median(abs(figure.gap) for figure in figures) < 0.12
    assert all(ep8.ours < ep64.ours for ep8, ep64 in zip(figures[:4], figures[6:], strict=False))


def test_v41_decode_barely_depends_on_context():
    system = preset("deepseek-v4.1-flash", "gb200", "deepinfer", "decode")
    short_s, long_s = predict(system, [{"context": 64_000}, {"context": 855_000}], gpus=4, batch_per_gpu=1).tpot_s
    assert 1 < long_s / short_s == approx(9.53 / 8.86, abs=0.1)


def test_command_prints_every_figure_and_slip(cli, result):
    text = cli("reproduce").stdout
    words = " ".join(text.split())
    assert all(figure.name in text and (figure.slip or "") in words for figure in result.figures)
    assert max(map(len, text.splitlines())) <= 100


def test_command_picks_one_analysis_as_json(cli):
    document = json.loads(cli("reproduce", "Hardware", "--json").stdout)
    (analysis,) = document["analyses"]
    assert (document["format_version"], analysis["name"]) == (1, "hardware")
    assert analysis["sections"][0]["figures"][0] == approx(
        {"name": "DeepSeek-V3", "published": 70, "ours": 70.272, "basis": "exact", "slip": None, "gap": 0.272 / 70}
        | {"planner": True}
    )


def test_help_and_errors_name_every_analysis(cli):
    error = cli("reproduce", "celings", status=2).stderr
    usage = cli("reproduce", "--help").stdout
    assert "Did you mean 'ceilings'?" in error
    assert all(name in error and f" {name} " in usage for name in ANALYSES)
