"""Stands in for `sglang serve`, with a worker process as engines have. A token takes STEP_S, a prompt twice that."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

from aiohttp import web

STEP_S = float(os.environ["STEP_S"])
ONE_AT_A_TIME = asyncio.Lock()
parser = argparse.ArgumentParser(allow_abbrev=False)
for size in ("--port", "--tp-size", "--ep-size", "--attn-dp-size"):
    parser.add_argument(size, type=int, default=1)
for text in ("--host", "--disaggregation-mode", "--disaggregation-transfer-backend"):
    parser.add_argument(text)
ARGUMENTS, _ = parser.parse_known_args()


async def complete(request):
    body = await request.json()
    if body.get("bootstrap_host") != "2.2.2.2":  # the marker of a request that has no other phase
        raise web.HTTPBadRequest
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    if ARGUMENTS.disaggregation_mode == "prefill":
        async with ONE_AT_A_TIME:
            await asyncio.sleep(2 * STEP_S)
    for _ in range(body["max_tokens"]):
        await asyncio.sleep(STEP_S)
        await response.write(f"data: {json.dumps({'choices': [{'text': ' w1'}]})}\n\n".encode())
    await response.write(b"data: [DONE]\n\n")
    return response


async def describe(_):
    return web.json_response(vars(ARGUMENTS) | {"internal_states": [{}], "data": []})


if __name__ == "__main__":
    worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    with Path(os.environ["STARTED"]).open("a") as started:
        print(json.dumps(vars(ARGUMENTS) | {"pids": [os.getpid(), worker.pid]}), file=started)
    app = web.Application()
    pages = [web.get(path, describe) for path in ("/health", "/v1/models", "/server_info")]
    app.add_routes([*pages, web.post("/v1/completions", complete)])
    web.run_app(app, host=ARGUMENTS.host, port=ARGUMENTS.port)
