"""The link in a warning. It is its own credential, and only a POST to it changes anything."""

from fastapi import APIRouter, Request, Response

from app.api.auth import TheHub
from app.api.rendering import render
from app.core.errors import Refusal
from app.core.fields import Text
from app.lifecycle import views, warnings

router = APIRouter(include_in_schema=False)


@router.api_route("/keep/{token}", methods=["GET", "HEAD", "POST"])
async def keep(hub: TheHub, request: Request, token: Text) -> Response:
    kept = request.method == "POST"
    try:
        vm = await warnings.keep(hub, token) if kept else await warnings.vm_to_keep(hub, token)
        view = await views.get_vm(hub, vm)
    except Refusal as refusal:
        return render("keep.html", refusal.status, refusal=refusal)
    gone = view.state in ("recycling", "recycled")
    return render("keep.html", 410 if gone else 200, vm=view, gone=gone, kept=kept)
