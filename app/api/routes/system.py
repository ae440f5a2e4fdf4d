"""Probes, metrics and the guest's code."""

from functools import cache

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from app.access.tokens import Scope
from app.api.auth import TheHub, allow
from app.api.intake import json_router
from app.guest import bundle

router = json_router("system", prefix="")

_guest = cache(bundle.build)


@router.get("/healthz")
async def alive() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/readyz")
async def ready(hub: TheHub) -> dict[str, str]:
    """503 without PostgreSQL. Without Redis, tasks and signals are still accepted."""
    await hub.db.now()
    return {"status": "ok"}


@router.get("/metrics", response_class=Response, dependencies=[allow(Scope.READ, Scope.METRICS)])
async def metrics(hub: TheHub) -> Response:
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)


@router.get("/guest.pyz", response_class=Response)
async def guest() -> Response:
    """The edge and the activity agent, for Python 3.9 and later."""
    return Response(_guest(), media_type="application/zip")
