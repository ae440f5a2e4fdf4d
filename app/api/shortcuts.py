"""Calls a busy route's own function, for a request with nothing unusual about it.

FastAPI's routing, middleware and dependencies cost several times what these routes do. A request
that is not small and valid, with a good token, goes the long way: no refusal is worded here.
"""

import inspect
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from fastapi import FastAPI, Request, Response
from pydantic import create_model
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from app.api.auth import hub_of
from app.api.intake import StrictRoute
from app.api.protocol import UntilHangUp
from app.core.errors import Refusal
from app.core.text import parse_json
from app.hub import Hub

_JSON = (b"content-type", b"application/json")


class Reply(NamedTuple):
    status_code: int
    raw_headers: list[tuple[bytes, bytes]]
    body: bytes


class WholeRequest(Request):
    """All of it has arrived."""

    def __init__(self, scope: Scope, body: bytes) -> None:
        self.scope, self.content = scope, body

    async def body(self) -> bytes:
        return self.content


class _Status:
    """All of a `Response` that these routes set."""

    status_code: int | None = None


class Shortcut:
    def __init__(self, api: FastAPI, route: StrictRoute) -> None:
        self.method, self.match = min(route.methods or {"GET"}).encode(), route.path_regex.fullmatch
        self._route, self._handlers = route, api.exception_handlers
        (self._guard,) = route.guards
        provided = {each.name: each.call for each in route.dependant.dependencies if each.name}
        assert {*provided.values()} <= {hub_of, self._guard}
        self._caller = next((name for name, call in provided.items() if call is not hub_of), None)
        self._headers = {each.name: each.alias for each in route.dependant.header_params}
        self._body = next((each.name for each in route.dependant.body_params), None)
        takes = inspect.signature(route.endpoint).parameters
        self._takes = frozenset(takes)
        from_caller: dict[str, Any] = {
            name: (each.annotation, ... if each.default is each.empty else each.default)
            for name, each in takes.items()
            if name not in (*provided, "request", "response")
        }
        self._validator = create_model(route.name, **from_caller).__pydantic_validator__

    async def serve(self, hub: Hub, request: WholeRequest, token: str) -> Reply | Response | None:
        """None, with nothing done, if it must go the long way. `token` is the whole header."""
        route, status = self._route, _Status()
        try:
            hub.db.connections.refuse_if_backed_up()
            caller = await self._guard.admit(hub, token, request.scope["path_params"])
            arguments = self._arguments(request)
        except (Refusal, ValueError):
            return None
        if self._caller:
            arguments[self._caller] = caller
        if "response" in self._takes:
            arguments["response"] = status
        try:
            if route.ends_with_its_caller:
                with UntilHangUp(request.scope):
                    answer = await route.endpoint(hub=hub, **arguments)
            else:
                answer = await route.endpoint(hub=hub, **arguments)
        except ClientDisconnect:
            raise
        except Exception as error:
            route.note_failure(hub, error)
            kind = next(kind for kind in type(error).__mro__ if kind in self._handlers)
            if kind is Exception:
                raise
            answer = await self._handlers[kind](request, error)  # type: ignore[misc]
        if isinstance(answer, Response):
            return answer
        code = status.status_code or route.status_code or 200
        if answer is None:
            return Reply(code, [], b"")
        body = to_json(answer)
        return Reply(code, [_JSON, (b"content-length", b"%d" % len(body))], body)

    def _arguments(self, request: WholeRequest) -> dict[str, Any]:
        given = request.scope["path_params"]
        if query := request.scope["query_string"]:
            if not (asked := _parsed(query)).keys() <= self._route.query_names:
                raise ValueError
            given = given | asked
        for name, header in self._headers.items():
            given = given | {name: request.headers.get(header)}
        if request.content and self._body:
            given = given | {self._body: parse_json(request.content)}
        arguments: dict[str, Any] = vars(self._validator.validate_python(given))
        if "request" in self._takes:
            arguments["request"] = request
        return arguments


@lru_cache(maxsize=256)
def _parsed(query: str) -> dict[str, str]:
    return dict(parse_qsl(query, keep_blank_values=True))
