"""Serves the files of `server/web/`."""

from importlib.resources import files
from pathlib import PurePath
from typing import Literal

from fastapi import APIRouter, Response

router = APIRouter(include_in_schema=False)

# FastAPI refuses any other name, so a request cannot reach another file.
AssetName = Literal["page.css", "page.js", "api.js", "dom.js", "reading.js"]

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
}


@router.get("/")
async def page() -> Response:
    return _file_response("index.html")


@router.get("/web/{name}")
async def asset(name: AssetName) -> Response:
    return _file_response(name)


def _file_response(name: str) -> Response:
    content = (files("lorgnette.server") / "web" / name).read_bytes()
    return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[PurePath(name).suffix])
