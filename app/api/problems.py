"""Every error is an RFC 9457 problem document."""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from redis import RedisError
from starlette.exceptions import HTTPException

from app.core.errors import Refusal
from app.core.fields import describe
from app.core.text import storable

MEDIA_TYPE = "application/problem+json"


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str


DOCUMENTED: dict[int | str, dict[str, Any]] = {
    status: {"description": text, "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}
    for status, text in (("4XX", "Refused, with the cause"), ("5XX", "A store or provider failed"))
}


def problem(status: int, detail: str, **facts: object) -> JSONResponse:
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=storable(detail, 2000))
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return JSONResponse(body.model_dump() | facts, status, headers, MEDIA_TYPE)


def crash() -> JSONResponse:
    return problem(500, "Ebbtide hit a fault of its own; the API's log has the details")


def install(api: FastAPI) -> None:
    @api.exception_handler(Refusal)
    async def refused(request: Request, error: Refusal) -> JSONResponse:
        return problem(error.status, str(error), **error.facts)

    @api.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        return problem(422, describe(error.errors()))

    @api.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> JSONResponse:
        hint = "; /openapi.json lists every call" if error.status_code in (404, 405) else ""
        answer = problem(error.status_code, error.detail + hint)
        answer.headers.update(error.headers or {})
        return answer

    @api.exception_handler(RedisError)
    async def redis_down(request: Request, error: RedisError) -> JSONResponse:
        return problem(503, f"Redis is not available ({error}); check the server and redis_url")

    @api.exception_handler(Exception)
    async def crashed(request: Request, error: Exception) -> JSONResponse:
        return crash()
