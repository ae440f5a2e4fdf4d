"""The platform that the demo's hub looks after: an `http` provider, and a webhook inbox."""

import hmac
import json
import secrets
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

from app.guest.protocol import new_secret, sign
from app.local.demo.sandboxes import Sandbox
from app.local.ports import HOST


class Platform(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self) -> None:
        super().__init__((HOST, 0), _Handler)
        self.url = f"http://{HOST}:{self.server_port}"
        self.token = secrets.token_hex(16)
        self.webhook_secret = new_secret()
        self.sandboxes: dict[str, Sandbox] = {}
        self.events: list[dict[str, Any]] = []

    def handle_error(self, request: Any, client_address: Any) -> None:
        """The demo kills a worker mid-call, so broken connections are expected."""

    def answer(self, method: str, path: list[str]) -> tuple[int, object]:
        living = {name: each for name, each in self.sandboxes.copy().items() if each.running}
        match method, path:
            case "GET", ["health"]:
                return 200, {}
            case "GET", ["vms"]:
                return 200, {"vms": [_describe(each) for each in living.values()], "next": None}
            case _, ["vms", name, *action] if name in living:
                return _control(living[name], method, action)
        return 404, {"error": "no such sandbox"}


def _control(sandbox: Sandbox, method: str, action: list[str]) -> tuple[int, object]:
    match method, action:
        case "GET", []:
            pass
        case "POST", ["sleep"]:
            sandbox.calls.append("sleep")
            sandbox.sleep()
        case "POST", ["wake"]:
            sandbox.calls.append("wake")
            sandbox.wake()
        case "DELETE", []:
            sandbox.calls.append("delete")
            if sandbox.undeletable:
                return 500, {"error": "volume is still attached"}
            sandbox.kill()
        case _:
            return 405, {"error": "no such action"}
    return 200, _describe(sandbox)


def _describe(sandbox: Sandbox) -> dict[str, str]:
    return {"id": sandbox.name, "state": "sleeping" if sandbox.asleep else "running"}


class _Handler(BaseHTTPRequestHandler):
    server: Platform

    def do_GET(self) -> None:
        status, answer = self._route()
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_DELETE = do_GET

    def _route(self) -> tuple[int, object]:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.path == "/events" and self._is_signed(body):
            self.server.events.append(json.loads(body))
            return 200, {}
        if self._carries("authorization", f"Bearer {self.server.token}"):
            return self.server.answer(self.command, urlsplit(self.path).path.split("/")[1:])
        return 401, {"error": "no valid token or signature"}

    def _is_signed(self, body: bytes) -> bool:
        sent_at = int(self.headers.get("webhook-timestamp", 0))
        expected = sign(self.server.webhook_secret, self.headers["webhook-id"], sent_at, body)
        return self._carries("webhook-signature", expected["webhook-signature"])

    def _carries(self, header: str, value: str) -> bool:
        return hmac.compare_digest(self.headers.get(header, "").encode(), value.encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass
