"""Engines' URLs, on servers that the tests start on loopback."""

import base64
import socket
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from pytest import approx

from costmodel.errors import InputError
from moeplan.files.metrics import sources, web
from moeplan.files.metrics.reader import observe
from tests.moeplan.files.metrics.mock_pages import TRAFFIC, traffic, vllm

SECRET = "hunter2"


@pytest.fixture
def serve(monkeypatch):
    """Answers in turn, and then with the last again. An answer is a page, or a status, headers and a page."""
    servers = []
    clock = SimpleNamespace(now_s=1.8e9)
    clock.time = lambda: clock.now_s
    clock.sleep = lambda pause_s: setattr(clock, "now_s", clock.now_s + pause_s)
    monkeypatch.setattr(sources, "time", clock)

    def start(*answers):
        asked = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                answer = answers[min(len(asked), len(answers) - 1)]
                asked.append((self.path, self.headers["Authorization"]))
                status, headers, page = (200, {}, answer) if isinstance(answer, str) else answer
                self.send_response_only(status)
                for name, value in ({"Content-Length": len(page)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(page.encode())

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,)).start()
        return f"127.0.0.1:{servers[-1].server_port}", asked

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def scrape(url):
    return observe([url], None, "1h", ["aggregated"])


def refusal(host, as_prometheus=False):
    url = f"http://me:{SECRET}@{host}/{SECRET}?token={SECRET}"
    with pytest.raises(InputError) as error:
        if as_prometheus:
            observe([], url, "1h", ["aggregated"])
        else:
            scrape(url)
    assert SECRET not in "".join(traceback.format_exception(error.value))
    return str(error.value)


def test_a_url_is_scraped_twice_with_its_password_and_without_a_proxy(serve, monkeypatch):
    proxy, proxied = serve("")
    monkeypatch.setenv("http_proxy", f"http://{proxy}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    host, asked = serve(vllm(400), vllm(1000))
    seen = scrape(f"http://me:{SECRET}%2F@{host}?token={SECRET}")
    assert (seen.requests, seen.window_s, seen.pools["aggregated"].requests_per_s) == (600, 5, 120)
    assert traffic(seen) == approx(TRAFFIC) and not proxied
    assert asked == [(f"/metrics?token={SECRET}", "Basic " + base64.b64encode(f"me:{SECRET}/".encode()).decode())] * 2


def test_few_requests_between_the_scrapes_give_only_the_rate(serve):
    seen = scrape(f"http://me:{SECRET}@{serve(vllm(400), vllm(410))[0]}/metrics")
    assert (seen.requests, seen.window_s, seen.pools["aggregated"].requests_per_s) == (410, None, 2)
    assert "only 10 requests" in seen.notes[-1]


def test_counts_that_fall_give_no_rate(serve):
    seen = scrape(f"http://me:{SECRET}@{serve(vllm(900), vllm(400))[0]}/metrics")
    assert seen.pools["aggregated"].requests_per_s is None
    assert "several instances" in seen.notes[0] and SECRET not in seen.model_dump_json()


def test_a_redirect_is_followed_only_on_the_same_server(serve):
    host, asked = serve((307, {"Location": "/metrics/"}, ""), vllm(400))
    assert scrape(f"http://{host}/metrics").requests == 400 and asked[1][0] == "/metrics/"
    other, reached = serve(vllm(400))
    assert "another address" in refusal(serve((302, {"Location": f"http://{other}/metrics"}, ""))[0])
    assert not reached


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((404, {}, ""), "--enable-metrics"),
        ((403, {}, ""), "user and password"),
        ((302, {"Location": "/again"}, ""), "keeps redirecting"),
        ((200, {"Content-Length": 99_999}, vllm(400)), "cut short"),
        ("[]", "/prometheus/metrics"),
        ("#" * 20_000, "sent more than"),
    ],
    ids=["404", "403", "loop", "cut", "json", "large"],
)
def test_a_bad_answer_names_its_cause_and_no_secret(serve, monkeypatch, answer, message):
    monkeypatch.setattr(web, "MAX_ANSWER_BYTES", 10_000)
    assert message in refusal(serve(answer)[0])


@pytest.mark.parametrize("answer", [(404, {}, ""), "<html>", '{"data": []}'])
def test_another_server_is_not_taken_for_prometheus(serve, answer):
    assert "does not answer as Prometheus" in refusal(serve(answer)[0], as_prometheus=True)


def test_a_server_that_refuses_or_stays_silent(monkeypatch):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{listener.getsockname()[1]}"
        assert "refused" in refusal(host)
        listener.listen()
        monkeypatch.setattr(web, "TIMEOUT_S", 0.05)
        assert "did not answer" in refusal(host)


@pytest.mark.parametrize("url", ["me:{}@host:80", "http://me:1/{}@host", "ftp://{}@host", "http://host/a b?t={}"])
def test_a_url_that_cannot_be_read_is_not_shown(url):
    with pytest.raises(InputError, match="cannot be read") as error:
        sources._parse_source(url.format(SECRET))
    assert SECRET not in str(error.value)
