"""Serves the files of `server/web/`, and the styles that the page shares with the review file."""

from importlib.resources import files
from pathlib import PurePath
from typing import Literal

from fastapi import APIRouter, Response

router = APIRouter(include_in_schema=False)

# FastAPI refuses any other name, so a request cannot reach another file.
AssetName = Literal[
    "api.js",
    "answer.js",
    "comparison.js",
    "diff.js",
    "differences.js",
    "dom.js",
    "doubts.js",
    "page.css",
    "page.js",
    "picture.js",
    "review.css",
    "run.js",
]

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # A document's links must cause no lookup until one is used.
}


@router.get("/")
async def page() -> Response:
    return _file_response("index.html")


@router.get("/web/{name}")
async def asset(name: AssetName) -> Response:
    return _file_response(name)


def _file_response(name: str) -> Response:
    folder = files("lorgnette.server") / "web"
    if name == "review.css":
        folder = files("lorgnette.documents.output")
    content = (folder / name).read_bytes()
    return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[PurePath(name).suffix])
