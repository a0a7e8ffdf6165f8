"""The routes for a load balancer or a monitor."""

from fastapi import APIRouter, Request, Response

from lorgnette import __version__
from lorgnette.server.context import ServiceDep
from lorgnette.server.responses import Json

router = APIRouter()


@router.get("/health")
@router.get("/ping")
@router.post("/ping")
async def health(service: ServiceDep) -> Response:
    service.client.check()
    return Response()


@router.get("/version")
async def version() -> Json:
    return {"version": __version__}


@router.get("/load")
async def load(service: ServiceDep) -> Json:
    return {"server_load": service.open_requests}


@router.get("/metrics")
async def metrics(request: Request, service: ServiceDep) -> Response:
    content, media_type = service.metrics.page(request.headers.get("accept", ""))
    return Response(content, media_type=media_type)
