"""Serves the routes for a monitor while a batch runs."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import APIRouter

from lorgnette.server.app import build_app
from lorgnette.server.connection import track_requests
from lorgnette.server.http_server import HttpServer
from lorgnette.server.listener import describe_address
from lorgnette.server.routes import status
from lorgnette.server.service import Service

log = logging.getLogger(__name__)


class _MetricsServer(HttpServer):
    """It has the server's key, certificate and limits, but only the batch says when it ends."""

    def __init__(self, service: Service) -> None:
        super().__init__(service)
        front_page = APIRouter()
        front_page.add_api_route("/", status.metrics)  # vLLM's batch has them there too.
        self.config.app = track_requests(build_app(service, [status.router, front_page]))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await uvicorn.Server.startup(self, sockets)

    async def on_tick(self, counter: int) -> bool:
        return await uvicorn.Server.on_tick(self, counter)


@contextmanager
def serving_metrics(service: Service, listener: socket.socket) -> Iterator[None]:
    server = _MetricsServer(service)
    log.info("Serving the metrics at %s .", describe_address(listener, service.settings))
    # Outside the main thread, uvicorn leaves the signals alone.
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
