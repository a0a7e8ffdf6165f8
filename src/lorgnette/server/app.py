"""The routes, behind their guard."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from lorgnette import __version__
from lorgnette.server import about, convert, generation
from lorgnette.server.guard import Guard
from lorgnette.server.service import Service


def build_app(service: Service) -> FastAPI:
    # FastAPI's own pages would load scripts from another host.
    app = FastAPI(
        title="lorgnette",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.service = service
    for part in generation, convert, about:
        app.include_router(part.router, responses={"4XX": {"description": "OpenAI's error object"}})

    async def refuse(_: Request, error: Exception) -> Response:
        return service.explain(error).response()

    for kind in HTTPException, RequestValidationError:  # the guard answers for all others
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Guard, service=service)
    if origins := service.settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app
