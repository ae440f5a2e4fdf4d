"""The forward-auth call of a proxy in front of VMs. Its refusals are shown to their visitors."""

from functools import cache
from typing import Annotated, Any

from fastapi import Query, Request, Response
from fastapi.responses import HTMLResponse

from app.access.tokens import Scope
from app.api import visitors
from app.api.auth import TheHub, allow
from app.api.intake import json_router
from app.api.rendering import templates
from app.core.errors import Gone, Unavailable
from app.core.fields import NO_WAIT, Name, Wait
from app.vms import gate

router = json_router("signals")

_RETRY_SECONDS = 2
_NO_STORE = {"Cache-Control": "no-store"}
_PAGE: dict[str, Any] = {"content": {"text/html": {}, "application/problem+json": {}}}


@router.get(
    "/vms/{vm}/gate",
    status_code=204,
    dependencies=[allow(Scope.SIGNAL)],
    responses={410: {"description": "Gone", **_PAGE}, 503: {"description": "Not up yet", **_PAGE}},
)
async def pass_gate(
    hub: TheHub,
    request: Request,
    vm: Name,
    wait: Wait = NO_WAIT,
    port: Annotated[int | None, Query(ge=1, le=65535)] = None,
) -> Response:
    """Wakes the VM, and answers 204 once it is running and `port` accepts on its executor's host.

    Every request keeps it awake. A navigation or a write that is let through is activity.
    """
    is_use = visitors.is_use(dict(reversed(request.headers.items())))
    try:
        if await gate.admit(hub, vm, port, wait.total_seconds(), is_use=is_use):
            return Response(status_code=204, headers=_NO_STORE)
    except Unavailable:
        hub.turned_away = True
    except Gone:
        if "text/html" not in request.headers.get("accept", ""):
            raise
        return HTMLResponse(_page(reload_in=None), 410, _NO_STORE)
    return HTMLResponse(
        _page(reload_in=_RETRY_SECONDS), 503, _NO_STORE | {"Retry-After": str(_RETRY_SECONDS)}
    )


@cache
def _page(reload_in: int | None) -> str:
    return templates.get_template("gate.html").render(reload_in=reload_in)
