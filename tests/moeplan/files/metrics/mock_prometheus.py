"""A real Prometheus that scrapes mock engines, in a network namespace that has only loopback.

A mock serves its pages in turn, stamped 15 s apart, so that minutes of traffic take seconds at any speed.
"""

import fcntl
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from costmodel.errors import InputError
from moeplan.files.metrics.reader import observe
from tests.moeplan.files.metrics.mock_pages import stamped

ROOT = Path(__file__).parents[4]
INTERVAL_S = 15
ADDRESS = "127.0.0.1:9090"


def observed_by_prometheus(folder, mocks, questions):
    """A mock has `labels`, and `pages` with None while it is down. A question has `observe`'s arguments."""
    unpacked = Path(os.environ.get("PROMETHEUS_DIR", ROOT / ".prometheus")).absolute() / "usr/bin"
    program = shutil.which("prometheus", path=unpacked) or shutil.which("prometheus")
    if not program:
        pytest.skip("there is no Prometheus; run `make prometheus`")
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
        pytest.skip("there is no network namespace to keep Prometheus in (`unshare -rn`)")
    job = json.dumps({"program": program, "mocks": mocks, "questions": questions})
    command = ["unshare", "-rn", sys.executable, __file__]
    env = {"PYTHONPATH": str(ROOT), "PATH": os.environ["PATH"]}
    done = subprocess.run(command, input=job, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def start_mock(pages, end_s, finished):
    waiting = [
        None if page is None else stamped(page, end_s - INTERVAL_S * (len(pages) - 1 - i))
        for i, page in enumerate(pages)
    ]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not waiting:
                finished.set()
            elif page := waiting.pop(0):
                self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/plain; version=0.0.4\r\n\r\n" + page.encode())

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"127.0.0.1:{server.server_port}"


def answer(question):
    try:
        return observe([], f"http://{ADDRESS}/graph", **{"window": "1h"} | question).model_dump()
    except InputError as error:
        return str(error)


def main(program, mocks, questions):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # brings it up
    finished = [threading.Event() for _ in mocks]
    end_s = time.time()
    targets = [
        {"targets": [start_mock(mock["pages"], end_s, done)], "labels": mock["labels"]}
        for mock, done in zip(mocks, finished, strict=True)
    ]
    jobs = [{"job_name": "engines", "scrape_interval": "200ms", "static_configs": targets}]
    Path("prometheus.yml").write_text(json.dumps({"scrape_configs": jobs}))
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={ADDRESS}"]
    with subprocess.Popen([program, *options], stdout=sys.stderr) as prometheus:
        try:
            assert all(done.wait(120) for done in finished)
            print(json.dumps({name: answer(question) for name, question in questions.items()}))
        finally:
            prometheus.kill()


if __name__ == "__main__":
    main(**json.load(sys.stdin))
