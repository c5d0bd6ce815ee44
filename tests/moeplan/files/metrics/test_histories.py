"""Several saved scrapes: of several instances, or of one at several times."""

import os

import pytest
from pytest import approx

from costmodel.errors import InputError
from moeplan.files.metrics.reader import observe
from tests.moeplan.files.metrics.mock_pages import INPUT, RUNNING, TRAFFIC, sglang, stamped, traffic, vllm

NOW = 1_800_000_000


def open_metrics(page, time_s):
    return "".join(f'{line} {time_s} # {{trace="a"}} 1\n' for line in page.splitlines()) + "# EOF\n"


@pytest.mark.parametrize(
    ("pages", "rate"),
    [
        ({"b": sglang(1000), "a": sglang(400)}, None),
        ({f"run-{NOW}/a": sglang(400), f"run-{NOW}/b": sglang(1000)}, None),
        ({"a": sglang(0), "b": sglang(600)}, None),
        ({"decode1": vllm(400, started_s=NOW), "decode2": vllm(1000, started_s=NOW)}, None),
        ({"a": stamped(sglang(400), NOW), "b": stamped(sglang(1000), NOW + 60)}, 10),
        ({"a": open_metrics(sglang(400), NOW), "b": open_metrics(sglang(1000), NOW + 60)}, 10),
        ({f"a-{NOW}.prom": sglang(400), f"a-{NOW + 60}.prom": sglang(1000)}, 10),
        ({"2027-01-15T08:00:00/a": sglang(400), "2027-01-15T08:02:00/a": sglang(1000)}, 5),
    ],
)
def test_one_instance_at_two_times_gives_differences(read, monkeypatch, pages, rate):
    monkeypatch.setattr("moeplan.files.metrics.histories.MIN_FILE_GAP_S", 1e9)
    seen = read(pages)
    pool = seen.pools["aggregated"]
    assert (seen.requests, pool.targets, pool.requests_per_s) == approx((600, 1, rate))
    assert seen.window_s == approx(None if rate is None else 600 / rate)
    assert pool.running == RUNNING * pool.ranks
    assert traffic(seen) == approx(TRAFFIC) and "same instances" in seen.notes[0]


@pytest.mark.parametrize(
    "pages",
    [
        {"a": vllm(400, started_s=NOW), "b": vllm(1000, started_s=NOW + 3)},
        {"10.0.0.5.prom": sglang(400), "10.0.0.6.prom": sglang(1000)},
        {"worker-0": sglang(400), "worker-1": sglang(1000)},
        {"a": sglang(400) + "sglang:num_aborted_requests_total 9\n", "b": sglang(1000)},
        {
            "a": sglang(400) + "sglang:startup_time_seconds 91.2\n",
            "b": sglang(1000) + "sglang:startup_time_seconds 9\n",
        },
        {"a": stamped(sglang(400), NOW), "b": stamped(sglang(1000), NOW)},
    ],
)
def test_two_instances_add_up(read, pages):
    seen = read(pages)
    assert (seen.requests, seen.pools["aggregated"].targets) == (1400, 2) and "different instances" in seen.notes[0]


def test_the_means_are_those_between_the_scrapes(read):
    earlier = vllm(400).replace(f" {200.0 * INPUT}", " 100000.0", 1)  # rank 0 had shorter prompts
    assert read({"before": earlier, "after": vllm(1000)}).input_len == approx(INPUT + 300_000 / 600)


@pytest.mark.parametrize(
    "pages",
    [
        {"a-before": sglang(5000), "a-after": sglang(600)},
        {"a-t0": vllm(100, started_s=NOW), "a-t1": vllm(600, started_s=NOW + 99)},
        {"a": stamped(vllm(5000, started_s=NOW - 99), NOW), "b": stamped(vllm(600, started_s=NOW + 9), NOW + 60)},
    ],
)
def test_after_a_restart_the_counts_start_from_zero(read, pages):
    seen = read(pages)
    assert (seen.requests, seen.pools["aggregated"].requests_per_s) == (600, None)
    assert traffic(seen) == approx(TRAFFIC) and any("restart" in note for note in seen.notes)


def test_a_folder_holds_instances_at_several_times(read, tmp_path):
    counts = {"a": (100, 700, 60, 660), "b": (200, 500, 800, 1100)}
    read({f"all/{name}-{NOW + 60 * i}": sglang(n) for name, history in counts.items() for i, n in enumerate(history)})
    (tmp_path / "all/README").write_text("Scrapes of Monday.\n")
    seen = observe(["all", f"all/a-{NOW}"], None, "1h", ["aggregated"])
    assert (seen.requests, seen.window_s, seen.pools["aggregated"].requests_per_s) == approx((2160, 180, 15))
    assert "README" in seen.notes[0]


def test_modification_times_are_a_clock_only_with_a_note(read):
    read({"a": sglang(400), "b": sglang(1000)})
    for gap_s, rate in ((60, 10), (1, None), (-60, None)):
        os.utime("a", (NOW, NOW))
        os.utime("b", (NOW, NOW + gap_s))
        seen = observe(["a", "b"], None, "1h", ["aggregated"])
        assert seen.pools["aggregated"].requests_per_s == rate
        assert any("modification times" in note for note in seen.notes) == bool(rate)


def test_no_request_between_the_scrapes_gives_the_means_since_the_start(read):
    seen = read({f"a-{NOW}": sglang(400), f"a-{NOW + 60}": sglang(400)})
    assert (seen.requests, seen.window_s, seen.pools["aggregated"].requests_per_s) == (400, None, 0)


def test_a_scrape_that_was_cut_is_no_baseline(read):
    with pytest.raises(InputError, match="before seems to be cut short"):
        read({"before": "\n".join(sglang(400).split("\n")[:3]), "after": sglang(1000)})
