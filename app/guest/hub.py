"""Calls to the hub: http(s) only, no redirects, bounded in time and size, and never raising."""

from __future__ import annotations

import functools
import http.client
import json
import random
import ssl
import urllib.parse
import urllib.request
from typing import NamedTuple

_TIMEOUT = 10
_MAX_ANSWER = 4096


class Answer(NamedTuple):
    status: int  # 0 if there was no answer.
    detail: str
    is_problem: bool = False  # The hub's own errors are problem details; a proxy's are not.

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    def __str__(self) -> str:
        return f"HTTP {self.status} {self.detail!r}" if self.status else self.detail


def is_http_url(url: str) -> bool:
    try:
        parts = urllib.parse.urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def is_token(token: str) -> bool:
    """Checked first, because http.client would quote a bad one in its error."""
    return bool(token) and token.isascii() and token.isprintable()


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def post(url: str, token: str, body: object) -> Answer:
    headers = {
        "Authorization": f"Bearer {token}",
        "Content-Type": "application/json",
        "User-Agent": "ebbtide-guest",
    }
    try:
        request = urllib.request.Request(url, encode(body), headers)
        with _opener(request.type).open(request, timeout=_TIMEOUT) as response:
            return Answer(
                response.status,
                response.read(_MAX_ANSWER).decode(errors="replace")[:300],
                response.headers.get_content_type() == "application/problem+json",
            )
    except (OSError, ValueError, http.client.HTTPException) as error:
        return Answer(0, str(getattr(error, "reason", error)) or type(error).__name__)


def retry_delay(failing_for: float) -> float:
    """Quick after a blip, patient in an outage, and out of step with other guests."""
    return min(max(failing_for / 10, 0.2), 10) * random.uniform(0.5, 1)


@functools.cache
def _opener(scheme: str) -> urllib.request.OpenerDirector:
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.UnknownHandler())
    if scheme == "https":
        opener.add_handler(urllib.request.HTTPSHandler(context=ssl.create_default_context()))
    return opener
