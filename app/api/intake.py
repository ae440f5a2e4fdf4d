"""What every request goes through before its route: cheap refusals, and strict JSON."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.dependencies.utils import get_flat_params
from fastapi.routing import APIRoute
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.access.tokens import identify
from app.api.auth import NO_TOKEN, hub_of
from app.api.problems import DOCUMENTED, problem
from app.core.errors import Invalid, Refusal
from app.core.text import parse_json

MAX_BODY_BYTES = 32 * 2**20
MAX_FORM_BYTES = 2**20


class Intake:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers, limit = Headers(scope=scope), MAX_FORM_BYTES
        if scope["path"].startswith("/v1/"):
            if "authorization" not in headers:
                return await problem(401, NO_TOKEN)(scope, receive, send)
            limit = MAX_BODY_BYTES
        too_large = f"the body is over the limit of {limit // 2**20} MiB"
        if int(headers.get("content-length", 0)) > limit:
            return await problem(413, too_large)(scope, receive, send)

        async def bounded() -> Message:
            nonlocal limit
            message = await receive()
            limit -= len(message.get("body", b""))
            if limit < 0:
                raise HTTPException(413, too_large)
            return message

        return await self.app(scope, bounded, send)


class _StrictRequest(Request):
    async def json(self) -> Any:
        try:
            return parse_json(await self.body())
        except Refusal as refusal:  # FastAPI would hide the cause of any other error.
            raise HTTPException(refusal.status, str(refusal)) from None


class _StrictRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Any]:
        handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()
        known = {field.alias for field in get_flat_params(self.dependant)}
        known -= self.param_convertors.keys()

        async def strictly(request: Request) -> Response:
            # Were it ignored, a mistyped `dry_run` would do the real thing.
            if self.path.startswith("/v1/") and (unknown := request.query_params.keys() - known):
                takes = ", ".join(sorted(known)) or "none"
                raise Invalid(f"{min(unknown)[:60]}: unknown query parameter; this takes {takes}")
            if self.path.startswith("/v1/") and _is_large(request):
                # FastAPI reads a body before it checks a token. Strangers get no such room.
                token = request.headers["authorization"].partition(" ")[2].strip()
                await identify(await hub_of(request), token, request.path_params.get("task"))
            # Whatever `curl -d` calls it.
            MutableHeaders(scope=request.scope)["content-type"] = "application/json"
            return await handle(_StrictRequest(request.scope, request.receive))

        return strictly


def _is_large(request: Request) -> bool:
    length = int(request.headers.get("content-length", 0))
    return length > MAX_FORM_BYTES or "transfer-encoding" in request.headers


def json_router(tag: str, prefix: str = "/v1") -> APIRouter:
    return APIRouter(prefix=prefix, tags=[tag], route_class=_StrictRoute, responses=DOCUMENTED)
