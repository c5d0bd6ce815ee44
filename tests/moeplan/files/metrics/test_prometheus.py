import pytest
from pytest import approx

from costmodel.errors import InputError
from moeplan.files.metrics.choice import parse_labels
from moeplan.files.metrics.prometheus import parse_window_s
from tests.moeplan.files.metrics.mock_pages import RUNNING, TRAFFIC, frontend, sglang, vllm
from tests.moeplan.files.metrics.mock_prometheus import INTERVAL_S, observed_by_prometheus

RATE = 8
BOTH = ["prefill", "decode"]
STEADY = [5000 + RATE * INTERVAL_S * i for i in range(25)]
RESTARTED = [*STEADY[:12], None, None, *(RATE * INTERVAL_S * i for i in range(11))]
LEAVING = [*STEADY[:12], *[None] * 13]
COMING = [*[None] * 12, *RESTARTED[14:], 1320, 1440]


def mock(engine, counts, labels, **options):
    return {"labels": labels, "pages": [None if n is None else engine(n, **options) for n in counts]}


MOCKS = [
    mock(sglang, STEADY, {}, role="prefill", model="s", pp=(0, 1)),
    mock(sglang, RESTARTED, {}, role="decode", model="s", dp=(0, 1), tp=(0, 1), accept=2.5),
    mock(frontend, STEADY, {}, model="s"),
    mock(vllm, RESTARTED, {"job": "decode-test", "pod": "v-prefill-x7", "team": "a"}, role="prefill", model="v"),
    mock(vllm, STEADY, {"job": "decode-test", "pod": "v-decode-k2", "team": "b"}, role="decode", model="v", accept=2.5),
    mock(vllm, STEADY, {"pod": "left.1"}, role="prefill", model="bare"),
    mock(vllm, STEADY, {"pod": "right.1"}, role="decode", model="bare"),
    mock(vllm, STEADY, {"pod": "other"}, model="bare"),
    mock(vllm, LEAVING, {"role": "decode"}, model="rolled"),
    mock(vllm, COMING, {"role": "decode"}, model="rolled"),
    mock(vllm, STEADY, {"job": "pods", "instance": "a:1", "pod": "a"}, model="twice"),
    mock(vllm, STEADY, {"job": "services", "instance": "a:1"}, model="twice"),
]
QUESTIONS = {
    "sglang": {"phases": BOTH, "served_names": ["s"]},
    "vllm": {"phases": BOTH, "served_names": ["v"]},
    "long": {"phases": BOTH, "served_names": ["s"], "window": "90m"},
    "labelled": {"phases": BOTH, "labels": ["model_name=bare", "prefill:pod=left.*", "decode:pod=right.1"]},
    "rolled": {"phases": ["aggregated"], "served_names": ["rolled"]},
    "twice": {"phases": ["aggregated"], "labels": ["instance=a:1"]},
    "untold": {"phases": BOTH, "served_names": ["bare"]},
    "unnamed": {"phases": BOTH},
    "nothing": {"phases": BOTH, "labels": ['job=a"b\\']},
}


def test_a_real_prometheus_gives_back_the_traffic(tmp_path):
    """One test, since Prometheus takes 5 s to start scraping."""
    seen = observed_by_prometheus(tmp_path, MOCKS, QUESTIONS)
    for name in ("sglang", "vllm", "long", "labelled", "rolled", "twice"):
        assert {key: seen[name][key] for key in TRAFFIC} == approx(TRAFFIC, rel=0.02), name
        assert list(seen[name]["pools"]) == QUESTIONS[name]["phases"]
        for pool in seen[name]["pools"].values():
            assert (pool["targets"], pool["requests_per_s"]) == approx((1, RATE), rel=0.02), name
            assert pool["running"] == approx(RUNNING * pool["ranks"], rel=0.02), name
    assert seen["sglang"]["whole_requests_per_s"] == approx(RATE, rel=0.02)
    assert [seen[name]["accept_length"] for name in ("sglang", "vllm")] == approx([2.5, 2.5])
    notes = {"sglang": "A restart", "vllm": "by the label pod", "rolled": "part of the window", "twice": "counted once"}
    for name, note in notes.items():
        assert note in " ".join(seen[name]["notes"])
    assert "--metrics-label prefill:NAME=VALUE" in seen["untold"]
    assert "bare, rolled, s, twice, v" in seen["unnamed"]
    assert "no engine metrics" in seen["nothing"]


def test_windows_and_labels_are_checked():
    assert [parse_window_s(text) for text in ("90s", "1h30m", "1.5H", "7d")] == [90, 5400, 5400, 604_800]
    for text in ("60", "0s", "1 fortnight", "5ms"):
        with pytest.raises(InputError, match="--window"):
            parse_window_s(text)
    with pytest.raises(InputError, match="NAME=VALUE"):
        parse_labels(["prefill"])
