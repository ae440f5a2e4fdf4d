"""HTTP connections that cannot be held open for nothing. Uvicorn's own can, by a single byte."""

import asyncio
from time import monotonic

import httptools
from starlette.requests import ClientDisconnect
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from app.api import bodies

MAX_HEAD_BYTES = 256 * bodies.KIB

_HANG_UP_GRACE_SECONDS = 1.0  # Quick work is cheaper to finish than to cancel.


class UntilHangUp:
    """Cancels the work, and with it its statement, if the caller has left."""

    def __init__(self, scope: Scope) -> None:
        self._hung_up: asyncio.Future[None] = scope["hung_up"]
        self._task, self._cancelled = asyncio.current_task(), False

    def __enter__(self) -> None:
        self._hung_up.add_done_callback(self._cancel)

    def __exit__(self, kind: object, *_: object) -> None:
        self._hung_up.remove_done_callback(self._cancel)
        task, self._task = self._task, None
        if self._cancelled and task and not task.uncancel() and kind is asyncio.CancelledError:
            raise ClientDisconnect from None

    def _cancel(self, _: object) -> None:
        self._cancelled = bool(self._task and self._task.cancel())


class Protocol(HttpToolsProtocol):
    """Ends one that stalls in its headers, in a body that was refused, or in reading its answer.

    A refused body is read and dropped until then, or its sender might never see the refusal.
    """

    is_receiving = False
    _head_bytes: int | None = None

    def is_serving(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def note_progress(self) -> None:
        self._stalls_at = monotonic() + bodies.LONGEST_STALL_SECONDS
        self._was_unsent = self.transport.get_write_buffer_size()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive = bodies.LONGEST_STALL_SECONDS  # type: ignore[assignment]
        self.hung_up = self.loop.create_future()
        self.note_progress()
        self._check()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.loop.call_later(_HANG_UP_GRACE_SECONDS, self.hung_up.set_result, None)
        self._timer.cancel()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.is_receiving, self._head_bytes = True, 0
        self.scope["hung_up"] = self.hung_up  # type: ignore[typeddict-unknown-key]

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()
            self.is_receiving = False

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while data:
            data = self._parse(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response("The request's headers are too large.")

    def on_response_complete(self) -> None:
        if self.cycle.response_complete:
            self.cycle.body = bytearray()  # What had arrived of a body that was refused.
        super().on_response_complete()
        if not self.transport.is_closing():
            self.note_progress()

    def _parse(self, data: bytes) -> bytes:
        """Returns what is to be parsed next.

        The parser skips the body of a request that offers an upgrade, as some clients' do for
        HTTP/2. We decline, so such a request is read again without its offer.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            if (method := self.parser.get_method()) != b"CONNECT":
                version = self.parser.get_http_version().encode()
                lines = [b"%b: %b" % line for line in self.headers if line[0] != b"upgrade"]
                head = [b"%b %b HTTP/%b" % (method, self.url, version), *lines, b"", b""]
                self.parser = httptools.HttpRequestParser(self)
                return b"\r\n".join(head) + data[offer.args[0] :]
            self.send_400_response("This is not a proxy.")
        except httptools.HttpParserError:
            self.send_400_response("The request is not valid HTTP.")
        return b""

    def _check(self) -> None:
        if monotonic() >= self._stalls_at:
            unsent = self.transport.get_write_buffer_size()
            if not (unsent < self._was_unsent or (self.is_serving() and not unsent)):
                self.transport.abort()
                return
            self.note_progress()
        self._timer = self.loop.call_later(max(self._stalls_at - monotonic(), 0.01), self._check)
