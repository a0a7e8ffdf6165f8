"""Lets a request keep the prefix of --root-path, for proxies that do not strip it."""

from starlette.routing import Match, Router
from starlette.types import ASGIApp, Receive, Scope, Send


class OptionalPrefix:
    """uvicorn puts the root path before every path, so such a request has it twice."""

    def __init__(self, app: ASGIApp, router: Router) -> None:
        self._app = app
        self._router = router

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(self._with_one_prefix(scope), receive, send)

    def _with_one_prefix(self, scope: Scope) -> Scope:
        root_path = scope.get("root_path", "")
        if scope["type"] != "http" or not root_path:
            return scope
        prefix = "/" + root_path.strip("/")
        sent_path = scope["path"].removeprefix(root_path)
        # Under --root-path /v1, the path /v1/models has been stripped already.
        if not sent_path.startswith(f"{prefix}/") or self._has_route(scope):
            return scope
        return {**scope, "path": root_path + sent_path.removeprefix(prefix)}

    def _has_route(self, scope: Scope) -> bool:
        matches = (route.matches(dict(scope)) for route in self._router.routes)
        return any(match != Match.NONE for match, _ in matches)
