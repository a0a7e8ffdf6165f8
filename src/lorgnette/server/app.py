"""The ASGI application: the routes, behind their guard."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from lorgnette import __version__
from lorgnette.server.guard import Guard
from lorgnette.server.routes import convert, generation, models, status, tokenization, web_page
from lorgnette.server.service import Service

_ROUTE_MODULES = (generation, convert, status, models, tokenization, web_page)


def build_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="lorgnette",
        version=__version__,
        # FastAPI's two documentation pages would load scripts from another host.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.service = service
    for module in _ROUTE_MODULES:
        app.include_router(
            module.router, responses={"4XX": {"description": "OpenAI's error object"}}
        )

    async def handle_error(request: Request, error: Exception) -> Response:
        return service.client_error(error).response()

    # FastAPI would answer these two in its own format. All other errors reach the guard.
    app.add_exception_handler(HTTPException, handle_error)
    app.add_exception_handler(RequestValidationError, handle_error)

    app.add_middleware(Guard, service=service)
    origins = service.settings.allowed_origins
    if origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app
