"""The routes for a load balancer or a monitor."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from lorgnette import __version__
from lorgnette.server.context import ServiceDep
from lorgnette.server.responses import Json

router = APIRouter()


@router.get("/health")
@router.get("/ping")
async def health(service: ServiceDep) -> Response:
    service.client.check()
    return Response()


@router.get("/version")
async def version() -> Json:
    return {"version": __version__}


@router.get("/metrics")
async def metrics(service: ServiceDep) -> Response:
    return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)
