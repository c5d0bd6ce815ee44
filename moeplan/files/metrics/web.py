"""Fetches a URL that the user gave, and no other host's. Messages name only its host, since the rest may be secret."""

import base64
import ipaddress
import re
import time
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import SplitResult, unquote, urlencode, urljoin, urlsplit

from costmodel.errors import InputError
from moeplan.files.metrics.engines import HOW_TO_ENABLE

TIMEOUT_S = 30.0
MAX_ANSWER_BYTES = 2**27
MAX_REDIRECTS = 3
_FIXES = {
    401: "Give a user and password in the URL, or save the page with curl and give the file.",
    422: "Use a shorter --window, or narrow the series with --metrics-label.",
}


class NotFound(InputError):
    """The server has no such page."""


@dataclass(frozen=True)
class Address:
    host: str  # with its scheme and port
    parts: SplitResult = field(repr=False)

    @classmethod
    def parse(cls, url: str, option: str) -> "Address":
        try:
            parts = urlsplit(url.strip())
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        # With an @ past the host, the start of a password would be taken for the host.
        if not is_valid or re.search(r"[^!-~]|@", parts.path + parts.query + parts.fragment):
            raise InputError(
                f"{option} has a URL that cannot be read. Write http://HOST:PORT/PATH, "
                "with spaces, and any / ? # or @ in a password, percent-encoded."
            )
        return cls(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}", parts)

    def get(self, path: str, **parameters: str) -> str:
        import http.client

        query = "&".join(part for part in (self.parts.query, urlencode(parameters)) if part)
        url = f"{self.host}{path}?{query}".removesuffix("?")
        try:
            for _ in range(MAX_REDIRECTS + 1):
                with self._open(url) as answer:
                    if answer.status == 200:
                        return self._read(answer)
                    if answer.status == 404:
                        raise NotFound(f"{self.host} answered with HTTP 404. Check the path. {HOW_TO_ENABLE}")
                    if "Location" not in answer.headers:
                        status = 401 if answer.status == 403 else answer.status
                        fix = _FIXES.get(status, "Check the URL and the server.")
                        raise InputError(f"{self.host} answered with HTTP {answer.status}. {fix}")
                    url = urljoin(url, answer.headers["Location"])
                if not url.startswith(f"{self.host}/"):
                    raise InputError(f"{self.host} redirects to another address. Give the final URL itself.")
            raise InputError(f"{self.host} keeps redirecting. Give the final URL itself.")
        except InputError:
            raise
        except OSError as error:
            cause = getattr(error, "reason", error)
            if isinstance(cause, TimeoutError):
                raise InputError(f"{self.host} did not answer within {TIMEOUT_S:g} s. Check the server.") from None
            why = getattr(cause, "strerror", None) or "the connection broke"
            raise InputError(f"{self.host} cannot be reached: {why}. Check the address, and that it runs.") from None
        except http.client.IncompleteRead:
            raise InputError(f"the answer of {self.host} was cut short. Try again.") from None
        except (http.client.HTTPException, ValueError):
            raise InputError(f"{self.host} gave no valid HTTP answer. Check the scheme and the port.") from None

    def _open(self, url: str) -> Any:
        from urllib import request

        opener = request.OpenerDirector()  # without the handlers that follow redirects
        proxies = request.ProxyHandler({} if self._is_loopback() else None)
        for handler in (proxies, request.HTTPHandler(), request.HTTPSHandler(), request.UnknownHandler()):
            opener.add_handler(handler)
        headers = {}
        if self.parts.username is not None:
            secret = f"{unquote(self.parts.username)}:{unquote(self.parts.password or '')}"
            headers["Authorization"] = f"Basic {base64.b64encode(secret.encode()).decode()}"
        return opener.open(request.Request(url, headers=headers), timeout=TIMEOUT_S)

    def _is_loopback(self) -> bool:
        name = self.parts.hostname or ""
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return name.rstrip(".").rpartition(".")[2] == "localhost"
        return address.is_loopback or address.is_unspecified

    def _read(self, answer: Any) -> str:
        from http.client import IncompleteRead

        data = bytearray()
        deadline = time.monotonic() + TIMEOUT_S
        while piece := answer.read1(2**20):
            data += piece
            if len(data) > MAX_ANSWER_BYTES:
                limit = f"{MAX_ANSWER_BYTES / 2**20:,.0f} MiB"
                raise InputError(f"{self.host} sent more than {limit}. Check the URL. For Prometheus: {_FIXES[422]}")
            if time.monotonic() > deadline:
                raise TimeoutError
        if answer.length:
            raise IncompleteRead(b"")
        return data.decode(errors="replace")
