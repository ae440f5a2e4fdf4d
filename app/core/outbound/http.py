"""Outbound HTTP: one attempt, no redirects, bounded in time and size."""

import asyncio
import resource
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from email.utils import parsedate_to_datetime
from functools import cached_property, lru_cache
from time import monotonic
from typing import IO, Any
from urllib.request import getproxies

from pyreqwest.client import Client, ClientBuilder
from pyreqwest.exceptions import BuilderError, DetailedPyreqwestError
from pyreqwest.http import Url
from pyreqwest.response import Response

from app.core.errors import Invalid, Refusal
from app.core.text import parse_json, storable
from app.guest.hub import is_loopback

MAX_ANSWER_BYTES = 8 * 2**20
BUSY = (429, 503)
"""The statuses with which a server says to slow down."""

_OPEN_FILES = 20_000
_SHORTEST_WAIT, _LONGEST_WAIT = 0.25, 3600
_IDLE_CONNECTIONS, _IDLE_SECONDS = 256, 4  # Under the 5 s at which many servers hang up.

# The client's buffer grows to half a megabyte as it reads a large answer quickly, and its
# connection keeps that. So such answers wait their turn unread, and connections are kept only for
# a URL whose recent answers were all small.
_LARGE_BYTES, _SLOW_SECONDS = 64 * 1024, 0.25
_DOWNLOADS_AT_ONCE, _DOWNLOADS_FROM_ONE_URL = 48, 12
_IDLE_IF_ANSWERS_MAY_BE_LARGE = 128


class HttpError(Exception):
    """No usable answer came back."""

    def __init__(self, message: str, *, may_have_arrived: bool = True) -> None:
        super().__init__(message)
        self.may_have_arrived = may_have_arrived


@dataclass(slots=True)
class Answer:
    status: int
    body: bytes
    retry_after: str | None = None
    size: int = 0
    rest: IO[bytes] | None = None
    """What follows `body`, if that was too much to keep in memory."""

    def load(self) -> "Answer":
        """The whole of it, in memory for only as long as the caller keeps it."""
        if self.rest is None:
            return self
        self.rest.seek(0)
        return Answer(self.status, self.body + self.rest.read(), self.retry_after, self.size)

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    def json(self) -> Any:
        """The parsed body, or None if it is not JSON."""
        try:
            return parse_json(self.body) if self.body else None
        except Refusal:
            return None

    def wait(self, now: float) -> timedelta | None:
        """What `Retry-After` asks for, within reason. `now` is in epoch seconds."""
        header = (self.retry_after or "").strip()
        try:
            if header.replace(".", "", 1).isdecimal():
                seconds = float(header)
            else:
                seconds = parsedate_to_datetime(header).timestamp() - now
        except (ValueError, OverflowError):
            return None
        return timedelta(seconds=min(max(seconds, _SHORTEST_WAIT), _LONGEST_WAIT))

    def __str__(self) -> str:
        excerpt = " ".join(self.body[:300].decode(errors="replace").split())
        return storable(f"HTTP {self.status}: {excerpt}" if excerpt else f"HTTP {self.status}")


def allow_many_connections() -> None:
    """Thousands of calls may be in flight, and the usual limit is 1,024 open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


class _Address:
    def __init__(self, url: str) -> None:
        self.url = Url(url)
        self._large_until = self._brief_until = 0.0

    @cached_property
    def on_loopback(self) -> bool:
        return is_loopback(self.url.host_str or "")

    @cached_property
    def downloads(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(_DOWNLOADS_FROM_ONE_URL)

    @property
    def answers_briefly(self) -> bool:
        return self._large_until < monotonic() < self._brief_until

    def note_size(self, size: int) -> None:
        if size > _LARGE_BYTES:
            self._large_until = monotonic() + _IDLE_SECONDS
        else:
            self._brief_until = monotonic() + _IDLE_SECONDS


class Http:
    """Must be made after a fork: the client runs threads of its own."""

    def __init__(self, timeout: timedelta) -> None:
        allow_many_connections()
        self._timeout, self._has_proxy = timeout, bool(getproxies())
        self._address = lru_cache(maxsize=2048)(_Address)
        self._downloads = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)
        self._clients: dict[tuple[bool, int], Client] = {}
        for proxied in {False, self._has_proxy}:  # So that a fault shows at the start.
            self._client(proxied, _IDLE_CONNECTIONS)

    async def request(
        self,
        method: str,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
        limit: int = MAX_ANSWER_BYTES,
        in_memory: int | None = None,
    ) -> Answer:
        """An answer over `limit` is an error. One over `in_memory` waits in a file until `load`."""
        address = self._address(url)
        # The library reads the proxy variables, `no_proxy` too, but does not spare loopback.
        proxied = self._has_proxy and not address.on_loopback
        idle = _IDLE_CONNECTIONS
        if in_memory:
            idle = _IDLE_IF_ANSWERS_MAY_BE_LARGE if address.answers_briefly else 0
        client = self._client(proxied, idle)
        try:
            request = client.request(method, address.url).headers(headers or {})
            if body or method == "POST":  # As text: the client takes the GIL to release bytes.
                request = request.body_text(body.decode())
            async with request.streamed_read_buffer_limit(0).build_streamed() as response:
                answer = Answer(response.status, b"")
                if not answer.ok:
                    with suppress(ValueError):  # It is not ASCII.
                        answer.retry_after = response.get_header("retry-after")
                if response.get_header("content-length") != "0" and response.status != 204:
                    await self._read_body(response, answer, limit, in_memory or limit, address)
        except DetailedPyreqwestError as error:
            raise _failure(error) from None
        address.note_size(answer.size)
        return answer

    async def close(self) -> None:
        for client in self._clients.values():
            await client.close()

    async def _read_body(
        self, response: Response, answer: Answer, limit: int, in_memory: int, address: _Address
    ) -> None:
        """Only the start of an error's body is ever shown."""
        reader, declared = response.body_reader, response.get_header("content-length") or ""
        known_to_spill = answer.ok and declared.isdecimal() and int(declared) > in_memory
        if not known_to_spill:
            answer.body = bytes(await reader.read(in_memory + 1) or b"")
            answer.size = len(answer.body)
        if known_to_spill or (answer.ok and in_memory < answer.size <= limit):
            answer.rest = tempfile.TemporaryFile()  # noqa: SIM115
            with ExitStack() as turn:
                for places in (address.downloads, self._downloads):
                    await places.acquire()
                    turn.callback(places.release)
                # One that is slow to come keeps a small buffer, and so needs no turn.
                slow = asyncio.get_running_loop().call_later(_SLOW_SECONDS, turn.close)
                turn.callback(slow.cancel)
                while answer.size <= limit and (chunk := await reader.read_chunk()):
                    answer.size += answer.rest.write(chunk)
                    if answer.size > _LARGE_BYTES:
                        slow.cancel()
        if answer.size > limit and answer.ok:
            raise HttpError(f"the answer is over the limit of {limit / 2**20:g} MiB")

    def _client(self, proxied: bool, idle: int) -> Client:
        if (proxied, idle) not in self._clients:
            self._clients[proxied, idle] = _new_client(self._timeout, proxied, idle)
        return self._clients[proxied, idle]


def _new_client(timeout: timedelta, proxied: bool, idle: int) -> Client:
    builder = (
        ClientBuilder()
        .timeout(timeout)
        .follow_redirects(False)
        .http1_lower_case_headers()
        .pool_idle_timeout(timedelta(seconds=_IDLE_SECONDS))
        .pool_max_idle_per_host(idle)
        .user_agent("ebbtide")
        .default_headers({"content-type": "application/json"})
    )
    try:
        return (builder if proxied else builder.no_proxy()).build()
    except BuilderError as error:
        raise Invalid(
            f"cannot make an HTTP client ({_causes(error)[-1]}): install the system's CA "
            "certificates, or name a bundle in SSL_CERT_FILE"
        ) from None


def _causes(error: DetailedPyreqwestError) -> list[str]:
    return [cause["message"] for cause in error.details.get("causes") or ()] or [error.message]


def _failure(error: DetailedPyreqwestError) -> HttpError:
    causes = _causes(error)
    # The innermost cause, unlike the outer ones, never quotes the URL.
    cause = storable(causes[-1].partition(" (os error")[0].lower())
    # The library's ConnectError also covers a connection that closed after the request was sent.
    never_connected = "client error (Connect)" in causes
    return HttpError(
        "timed out" if isinstance(error, TimeoutError) else cause,
        may_have_arrived=not never_connected,
    )
