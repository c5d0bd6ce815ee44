"""One scrape of each engine, and the ways in which its counts repeat."""

import pytest
from pytest import approx

from costmodel.errors import InputError
from tests.moeplan.files.metrics.mock_pages import QUEUED, RUNNING, TRAFFIC, frontend, sglang, traffic, trtllm, vllm

BOTH = ("prefill", "decode")


@pytest.mark.parametrize(
    ("page", "engine", "ranks", "accept"),
    [
        (sglang(400), "sglang", 1, None),
        (sglang(400, dp=(0, 1), pp=(0, 1, 2), tp=(0, 1), accept=2.5), "sglang", 2, 2.5),
        (sglang(400).replace(":", "_"), "sglang", 1, None),
        (vllm(400, started_s=1.8e9), "vllm", 2, None),
        (vllm(400, accept=2.5), "vllm", 2, 2.5),
        (trtllm(400), "trtllm", 4, 2.5),
    ],
    ids=["sglang", "stages", "underscores", "vllm", "drafts", "trtllm"],
)
def test_one_scrape_gives_the_means_and_the_load(read, page, engine, ranks, accept):
    seen = read({"a": page})
    assert traffic(seen) == approx(TRAFFIC)
    assert (seen.engine, seen.models, seen.requests, seen.window_s) == (engine, ["m"], 400, None)
    assert seen.accept_length == approx(accept)
    pool = seen.pools["aggregated"]
    assert (pool.ranks, pool.running, pool.queued) == (ranks, ranks * RUNNING, ranks * QUEUED)
    assert (pool.cache_used, pool.requests_per_s) == (0.5, None)


@pytest.mark.parametrize(("further", "ranks"), [({"pp": (1,)}, 1), ({"tp": (8, 9)}, 1), ({"dp": (1,)}, 2)])
def test_a_further_node_adds_only_its_own_attention_ranks(read, further, ranks):
    pool = read({"a": sglang(400), "b": sglang(400, head=False, **further)}).pools["aggregated"]
    assert (pool.targets, pool.servers, pool.ranks, pool.running) == (2, 1, ranks, ranks * RUNNING)
    assert (pool.preempted_share, pool.imbalance) == approx((0.01 * ranks, 1.25))


@pytest.mark.parametrize("prefix", ["dynamo_frontend_", "shop_"])
def test_the_frontend_alone_gives_the_traffic(read, prefix):
    seen = read({f"a-{1_800_000_000 + t}": frontend(10 * t, prefix) for t in (10, 70)}, BOTH)
    assert traffic(seen) == approx(TRAFFIC)
    assert (seen.engine, seen.pools, seen.whole_requests_per_s, seen.whole_running) == (None, {}, 10, 40)


@pytest.mark.parametrize(
    "pages",
    [
        {"a": sglang(400, "prefill"), "b": sglang(400, "decode")},
        {"a": sglang(400, "prefill") + sglang(400, "decode")},
        {"prefill=a": vllm(400, "prefill"), "Decode=b": vllm(400, "decode")},
        {"prefill0.prom": vllm(400, "prefill"), "decode0.prom": vllm(400, "decode"), "c": frontend(400, model="M")},
    ],
    ids=["labelled", "one page", "given", "named"],
)
def test_both_pools_count_a_request_once(read, pages):
    seen = read(pages, BOTH)
    assert traffic(seen) == approx(TRAFFIC)
    assert seen.requests == 400 and tuple(seen.pools) == BOTH


def test_one_pool_gives_only_what_it_measures(read):
    decode = read({"decode=a": vllm(400, "decode")}, BOTH)
    assert traffic(decode) == approx(TRAFFIC | {"cache_hit": None, "ttft_ms": None})
    assert "no metrics of prefill" in decode.notes[-1]
    prefill = read({"a": sglang(400, "prefill")}, ("prefill",))
    assert traffic(prefill) == approx(TRAFFIC | {"output_len": None, "ttft_ms": None, "tpot_ms": None})


@pytest.mark.parametrize(
    ("pages", "phases", "message"),
    [
        ({"a": vllm(400, "prefill"), "b": vllm(400, "decode")}, BOTH, "nothing says whether .* --metrics prefill="),
        ({"decode=a": vllm(400, "prefill"), "prefill=b": vllm(400, "decode")}, BOTH, "answers with one token"),
        ({"decode=a": sglang(400, "prefill")}, BOTH, "its engine_type is prefill"),
        ({"a": sglang(400, "prefill")}, ("aggregated",), "launch files run only aggregated"),
        ({"decod=a": sglang(400)}, BOTH, "Did you mean 'decode'"),
        ({"a": sglang(400), "b": vllm(400)}, ("aggregated",), "of sglang, vllm"),
    ],
)
def test_roles_that_cannot_be_right_are_refused(read, pages, phases, message):
    with pytest.raises(InputError, match=message):
        read(pages, phases)


def test_a_model_is_chosen_by_its_served_name_or_a_label(read):
    pages = {"a": vllm(400, model="org/big") + vllm(900, model="small")}
    assert read(pages, served_names=["/models/Big"]).requests == 400
    assert read(pages, labels=["model_name=sm*"]).models == ["small"]
    with pytest.raises(InputError, match="several models: org/big, small"):
        read(pages, served_names=["other"])
    assert "the launch files serve other" in read({"a": vllm(400)}, served_names=["other"]).notes[0]


@pytest.mark.parametrize("page", [sglang(0), vllm(0)], ids=["sglang", "vllm"])
def test_an_idle_server_gives_no_figures(read, page):
    seen = read({"a": page})
    assert traffic(seen) == dict.fromkeys(TRAFFIC) and "no finished request" in seen.notes[-1]


@pytest.mark.parametrize(
    ("page", "message"),
    [
        ("<!DOCTYPE html><html></html>", "is a web page"),
        ('[{"iter": 5}]', "/prometheus/metrics"),
        ("go_goroutines 12\n", "--enable-metrics"),
        (sglang(400)[:-40], "cut short"),
        (sglang(400) + sglang(800), "comes twice"),
        (sglang(400).replace(" 600000.0", " 6.0"), "more hits"),
    ],
    ids=["html", "json", "other", "cut", "twice", "edited"],
)
def test_a_bad_page_names_its_cause(read, page, message):
    with pytest.raises(InputError, match=message):
        read({"a": page})


def test_what_surrounds_the_engines_lines_is_passed_over(read):
    page = "$ curl -i localhost:8000/metrics\nHTTP/1.1 200 OK\n\n" + vllm(400) + "vllm:e2e_sum NaN\n"
    assert traffic(read({"a": page.replace("\n", "\r\n")})) == approx(TRAFFIC)
    assert "cut short" in read({"a": vllm(400).rstrip()}).notes[0]
