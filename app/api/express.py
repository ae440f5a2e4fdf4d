"""A connection that answers small requests to the busiest routes by itself.

Uvicorn and ASGI cost as much as all the rest of such a request. Any other, and any that its
shortcut declines, is handed to them untouched.
"""

import asyncio
from typing import NamedTuple, cast
from urllib.parse import unquote

import httptools
import structlog
from fastapi import FastAPI, Response
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from app.api import bodies, problems
from app.api.protocol import Protocol
from app.api.shortcuts import Reply, Shortcut, WholeRequest

log = structlog.get_logger()

_UNUSUAL = frozenset([b"transfer-encoding", b"expect", b"upgrade"])
_BODY_FOLLOWS_SECONDS = 0.1  # Many clients write the head and the body apart.


class _Head:
    def __init__(self, text: bytes) -> None:
        self.size, self.url = len(text), b""
        self.lines: list[tuple[bytes, bytes]] = []
        parser = httptools.HttpRequestParser(self)
        parser.feed_data(text)
        self.method, self.first = parser.get_method(), dict(reversed(self.lines))
        self.length = int(self.first.get(b"content-length", 0))
        connection = self.first.get(b"connection", b"").lower()
        self.is_last = parser.get_http_version() != "1.1" or b"close" in connection

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.lines.append((name.lower(), value.rstrip(b" \t")))

    def is_usual(self) -> bool:
        streams = b"event-stream" in self.first.get(b"accept", b"")
        return self.length <= bodies.SMALL_BYTES and _UNUSUAL.isdisjoint(self.first) and not streams


class _Call(NamedTuple):
    shortcut: Shortcut
    head: _Head
    request: WholeRequest


class Express(Protocol):
    _unread = b""
    _awaiting_body: asyncio.TimerHandle | None = None
    _call: _Call | None = None
    _next_call: asyncio.Future[None] | None = None
    _is_last = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        state = cast(FastAPI, self.config.app).state
        self._hub, self._shortcuts = state.hub, state.shortcuts

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._next_call:
            self._next_call.cancel()

    def is_serving(self) -> bool:
        return bool(self._call or self._awaiting_body) or super().is_serving()

    def data_received(self, data: bytes) -> None:
        if self._call:
            self._unread += data
            self.flow.pause_reading()
        elif self.is_receiving or super().is_serving() or self.flow.write_paused:
            super().data_received(data)
        else:
            self._unread += data
            if not self._take():
                self._hand_over()

    def shutdown(self) -> None:
        self._is_last = True
        if self._awaiting_body:
            self._hand_over()
        elif not self._call:
            super().shutdown()

    def _take(self) -> bool:
        """Whether what is unread is, or may soon be, exactly one request for a shortcut."""
        head_size = self._unread.find(b"\r\n\r\n", 0, bodies.SMALL_BYTES) + 4
        try:
            head = _Head(self._unread[:head_size])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return False
        path, _, query = head.url.decode("latin-1").partition("?")
        for shortcut in self._shortcuts:
            if shortcut.method == head.method and (found := shortcut.match(path)):
                break
        else:
            return False
        missing = head_size + head.length - len(self._unread)
        if missing < 0 or (missing and self._awaiting_body) or not head.is_usual():
            return False
        self._unset_keepalive_if_required()
        if missing:
            self._awaiting_body = self.loop.call_later(_BODY_FOLLOWS_SECONDS, self._hand_over)
            return True
        names = found.groupdict()
        scope = {
            "path": path,
            "path_params": {k: unquote(v) for k, v in names.items()} if "%" in path else names,
            "query_string": query,
            "headers": head.lines,
            "hung_up": self.hung_up,
        }
        self._start(_Call(shortcut, head, WholeRequest(scope, self._unread[head_size:])))
        return True

    def _start(self, call: _Call) -> None:
        self._stop_awaiting_body()
        self._call = call
        if self._next_call:
            self._next_call.set_result(None)
        else:
            self.tasks.add(task := self.loop.create_task(self._answer_calls()))
            task.add_done_callback(self.tasks.discard)

    async def _answer_calls(self) -> None:
        """One task serves the whole connection, as making one costs a tenth of a request."""
        while self._call:
            await self._answer(self._call)
            if self.transport.is_closing():
                return
            self._next_call = self.loop.create_future()
            await self._next_call

    async def _answer(self, call: _Call) -> None:
        token = call.head.first.get(b"authorization", b"").decode("latin-1")
        try:
            reply = await call.shortcut.serve(self._hub, call.request, token)
        except ClientDisconnect:
            return
        except Exception:
            log.exception("request_failed")
            reply = problems.crash()
        self._call = None
        if reply is not None and not self.transport.is_closing():
            self._unread = self._unread[call.head.size + call.head.length :]
            self._send(reply, is_last=call.head.is_last or self._is_last)
        if self._unread:
            self._hand_over()

    def _send(self, reply: Reply | Response, *, is_last: bool) -> None:
        parts = [STATUS_LINE[reply.status_code]]
        for name, value in (*self.server_state.default_headers, *reply.raw_headers):
            parts += name, b": ", value, b"\r\n"
        parts += b"connection: close\r\n\r\n" if is_last else b"\r\n", bytes(reply.body)
        self.transport.write(b"".join(parts))
        self.note_progress()
        if is_last:
            self.transport.close()

    def _hand_over(self) -> None:
        self._stop_awaiting_body()
        data, self._unread = self._unread, b""
        if not self.transport.is_closing():
            self.flow.resume_reading()
            super().data_received(data)
            if self._is_last:
                super().shutdown()

    def _stop_awaiting_body(self) -> None:
        if self._awaiting_body:
            self._awaiting_body.cancel()
            self._awaiting_body = None
