"""The edge's HTTP side. Only a genuine, fresh and well-formed delivery reaches the runner."""

from __future__ import annotations

import contextlib
import json
import logging
import signal
import socket
import socketserver
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from app.guest import hub, protocol
from app.guest.edge.delivery import parse
from app.guest.edge.runner import BusyError, Options, Runner
from app.guest.errors import FatalError

log = logging.getLogger(__name__)

MAX_BODY = 8 << 20


def serve(host: str, port: int, secret: str, options: Options) -> None:
    """Returns after SIGTERM or SIGINT."""
    try:
        runner = Runner(options)
    except OSError as error:
        raise FatalError(f"cannot use {options.data_dir}: {error}; set --data-dir") from None
    try:
        server = Server(host, port, secret, runner)
    except OSError as error:
        raise FatalError(f"cannot listen on {host}:{port}: {error}; set --host or --port") from None
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: threading.Thread(target=server.shutdown).start())
    name = f"[{host}]" if ":" in host else host
    print(f"Ebbtide edge listening on http://{name}:{server.server_address[1]}", flush=True)
    runner.resume()
    with server:
        server.serve_forever(0.25)
    runner.stop()


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 4096

    def __init__(self, host: str, port: int, secret: str, runner: Runner) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.secret, self.runner = secret, runner
        super().__init__((host, port), Handler)


class Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 120  # Longer than clients keep an idle connection, so they close it first.

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # The hub gave up on this connection, and will retry.
            super().handle()

    def do_GET(self) -> None:
        if self.path == "/healthz":
            self._answer(200, {"status": "ok"})
        else:
            self._refuse(404, "the edge serves POST / and GET /healthz")

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or "Transfer-Encoding" in self.headers:
            self._refuse_unread(411, "send a Content-Length")
        elif len(length) > 20 or int(length) > MAX_BODY:
            self._refuse_unread(413, "a delivery is at most 8 MiB")
        elif len(body := self.rfile.read(int(length))) < int(length):
            self.close_connection = True  # No answer: a 4xx would fail the task for a cut line.
        elif self.path.partition("?")[0] != "/":
            self._refuse(404, "deliveries go to POST /")
        else:
            self._deliver(body)

    def _deliver(self, body: bytes) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        try:
            message_id = protocol.verify(self.server.secret, headers, body, time.time())
            fields = json.loads(body)
            if isinstance(fields, dict) and "deliveries" in fields:
                answer = self._accept_batch(fields["deliveries"])
            elif (delivery := parse(fields)).id == message_id:
                answer = self.server.runner.accept(delivery).fields()
            else:
                raise ValueError("webhook-id must equal hub_task_id")
        except BusyError as error:
            self._refuse(503, str(error))
        except protocol.ClockBehindError as error:
            self._refuse(409, str(error))
        except protocol.SignatureError as error:
            self._refuse(401, str(error))
        except (ValueError, RecursionError) as error:
            self._refuse(400, f"not a delivery: {error}")
        else:
            self._answer(200, answer)

    def _accept_batch(self, batch: object) -> dict[str, Any]:
        if not isinstance(batch, list):
            raise ValueError("deliveries must be a list")
        results: dict[str, dict[str, Any]] = {}
        for delivery in [parse(fields) for fields in batch]:
            try:
                results[delivery.id] = self.server.runner.accept(delivery).fields()
            except BusyError as error:
                results[delivery.id] = {"status": 503, "retry_after": 1, "detail": str(error)}
        # Results are left to their callbacks, or a few large ones would make the answer too large.
        return {"results": {id: said for id, said in results.items() if "result" not in said}}

    def _refuse_unread(self, status: int, detail: str) -> None:
        self.close_connection = True
        self._refuse(status, detail)
        # Closing on unread data resets the connection, and the sender would miss the answer.
        self.connection.settimeout(2)
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline and self.connection.recv(1 << 16):
            pass

    def _refuse(self, status: int, detail: str) -> None:
        if status != 503:
            log.warning("refused a request from %s: %s", self.client_address[0], detail)
        title = HTTPStatus(status).phrase
        self._answer(status, {"title": title, "status": status, "detail": detail})

    def _answer(self, status: int, fields: dict[str, Any]) -> None:
        body = hub.encode(fields)
        self.send_response_only(status)
        self.send_header("Content-Type", f"application/{'problem+' if status >= 400 else ''}json")
        self.send_header("Content-Length", str(len(body)))
        if status in (409, 503):
            self.send_header("Retry-After", "1")
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        log.debug(format, *args)
