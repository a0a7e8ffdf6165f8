"""The ASGI application: the routes, behind their guard."""

from collections.abc import Sequence

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from lorgnette import __version__
from lorgnette.server.guard import Guard
from lorgnette.server.root_path import OptionalPrefix
from lorgnette.server.routes import (
    convert,
    generation,
    models,
    responses,
    status,
    tokenization,
    web_page,
)
from lorgnette.server.service import Service

_ROUTE_MODULES = (generation, responses, convert, status, models, tokenization, web_page)


def build_app(service: Service, routers: Sequence[APIRouter] = ()) -> FastAPI:
    """Given `routers`, it has only those."""
    settings = service.settings
    app = FastAPI(
        title="lorgnette",
        version=__version__,
        # FastAPI's two documentation pages would load scripts from another host.
        docs_url=None,
        redoc_url=None,
        openapi_url=None if settings.disable_fastapi_docs else "/openapi.json",
        redirect_slashes=False,
    )
    app.state.service = service
    for router in routers or [module.router for module in _ROUTE_MODULES]:
        app.include_router(router, responses={"4XX": {"description": "OpenAI's error object"}})

    async def handle_error(request: Request, error: Exception) -> Response:
        return service.client_error(error).response()

    # FastAPI would answer these two in its own format. All other errors reach the guard.
    app.add_exception_handler(HTTPException, handle_error)
    app.add_exception_handler(RequestValidationError, handle_error)

    app.add_middleware(Guard, service=service)
    app.add_middleware(OptionalPrefix, router=app.router)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
        )
    return app
