"""Starts an exported router.sh before mock workers, sends it requests, and prints what happened as JSON.

It must run in a network namespace that has only loopback, since a router may call addresses that it was never given.
Its one argument is JSON: `script`, the workers' `roles` by port, the `engine`, the `model`, and `prompts`.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

JOB = json.loads(sys.argv[1])
KEY = os.environ.get("API_KEY")
SET_INTERFACE_FLAGS = 0x8914
UP = 1
served = []
answers_may_end = threading.Event()


class Worker(BaseHTTPRequestHandler):
    """Asks for the key where the engine does. A decoded stream stays open, so that its worker stays loaded."""

    def log_message(self, *_):
        pass

    def refuses(self):
        is_open = self.path.startswith("/health") if JOB["engine"] == "sglang" else not self.path.startswith("/v1")
        refused = KEY and not is_open and self.headers["Authorization"] != f"Bearer {KEY}"
        if refused:
            self.answer(401, {})
        return refused

    def answer(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        info = {"model_path": JOB["model"], "served_model_name": JOB["model"], "dp_size": 2, "api_key": KEY}
        pages = {"/health": {}, "/v1/models": {"data": [{"id": JOB["model"]}]}}
        if JOB["engine"] == "sglang":
            pages |= dict.fromkeys(("/server_info", "/get_server_info", "/model_info", "/get_model_info"), info)
        if not self.refuses():
            self.answer(200 if self.path in pages else 404, pages.get(self.path, {}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.refuses():
            return
        if self.path == "/v1/completions":
            self.complete(request)
        elif self.path == "/tokenize":
            tokens = list(request["prompt"].encode())
            self.answer(200, {"tokens": tokens, "count": len(tokens), "max_model_len": 4096})
        else:
            self.answer(404, {})

    def complete(self, request):
        port = self.server.server_port
        served.append({"port": port, "role": JOB["roles"][str(port)], "request": request})
        reply = {"choices": [{"index": 0, "text": f"from {port}"}], "kv_transfer_params": {"remote_port": port}}
        if JOB["roles"][str(port)] == "prefill" or not request.get("stream"):
            self.answer(200, reply)
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps(reply)}\n\n".encode())
        answers_may_end.wait()


def call(path, body=None, key=KEY):
    connection = HTTPConnection("127.0.0.1", 8000, timeout=20)
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    text = None if body is None else json.dumps(body)
    connection.request("GET" if body is None else "POST", path, text, headers)
    return connection.getresponse()


def complete(prompt, key=KEY, stream=True):
    return call("/v1/completions", {"model": JOB["model"], "prompt": prompt, "max_tokens": 8, "stream": stream}, key)


def wait_until_routing(router):
    deadline = time.monotonic() + 30
    while router.poll() is None and time.monotonic() < deadline:
        try:
            listed = call("/workers")
            workers = json.load(listed)["workers"] if listed.status == 200 else []
            if sum(worker["is_healthy"] for worker in workers) >= len(JOB["roles"]):
                return
        except ConnectionError:
            pass
        time.sleep(0.1)
    raise SystemExit("the router did not come up")


def listening():
    """The IPv4 addresses that any socket listens on, and `v6` for one of the other kind."""
    rows = [row.split() for name in ("tcp", "tcp6") for row in Path("/proc/net", name).read_text().splitlines()[1:]]
    hosts = {row[1].partition(":")[0] for row in rows if row[3] == "0A"}
    return sorted(socket.inet_ntoa(struct.pack("=I", int(host, 16))) if len(host) == 8 else "v6" for host in hosts)


def main():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with socket.socket() as control:
        fcntl.ioctl(control, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    for port in JOB["roles"]:
        threading.Thread(
            target=ThreadingHTTPServer(("127.0.0.1", int(port)), Worker).serve_forever, daemon=True
        ).start()
    router = subprocess.Popen([JOB["script"]], stdout=sys.stderr)
    try:
        wait_until_routing(router)
        streams, first_lines = [], []
        for prompt in JOB["prompts"]:
            streams.append(complete(prompt))
            first_lines.append(streams[-1].readline().decode())
        report = {"served": list(served), "first_lines": first_lines, "listening": listening()}
        if KEY:
            report["without_key"] = [complete("a", key, stream=False).status for key in (None, "wrong")]
            report["without_key"].append(call("/workers", {"url": "http://127.0.0.1:9"}, None).status)
            report["server_info"] = call("/get_server_info", key=None).read().decode()
        print(json.dumps(report))
    finally:
        answers_may_end.set()
        router.kill()
        router.wait()


if __name__ == "__main__":
    main()
