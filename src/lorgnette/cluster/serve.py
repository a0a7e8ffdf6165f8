"""The server as a Ray Serve application, each of whose replicas has an engine of its own."""

import logging
import os
import re
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from ray import serve
from ray.serve.context import _get_global_client

from lorgnette.cluster import Cluster
from lorgnette.cluster.placement import anchored, portable, processes
from lorgnette.cluster.session import confine_replica, connected, reserve, settle
from lorgnette.core.errors import EngineError, InputError
from lorgnette.core.limits import Limits
from lorgnette.core.options import EngineArgs
from lorgnette.server.run import bound, check_certificate
from lorgnette.server.settings import Settings
from lorgnette.system.notices import show_notices

log = logging.getLogger(__name__)

NAME = "lorgnette"  # of the application and of its deployment
# Serve's default would fill the replicas on the proxy's node, thousands of requests deep, before it used any other.
_ROUTER = "ray.serve.experimental.round_robin_router.RoundRobinRouter"
_SPARE = 64  # requests beyond the guard's limit, so that it is the guard that refuses them


class Replica:
    def __init__(self, args: EngineArgs, settings: Settings) -> None:
        from lorgnette.server.service import (
            Service,
        )  # only here, since torch takes seconds to import

        confine_replica()
        self._service = Service(settle(args), settings)

    def __serve_build_asgi_app__(self) -> Any:
        from lorgnette.server.app import build_app

        return build_app(self._service)

    async def check_health(self) -> None:
        self._service.client.check()

    def __del__(self) -> None:
        with suppress(AttributeError):  # it never loaded
            self._service.shutdown()


def application(args: EngineArgs, settings: Settings, **options: Any) -> serve.Application:
    """`options` are the deployment's."""
    if settings.allow_runtime_lora_updating:
        remedy = "Use --lora-modules or --lora-resolver-cache-dir."
        raise InputError(
            f"--allow-runtime-lora-updating would reach only one of Ray's replicas. {remedy}"
        )
    settings = replace(
        settings,
        served_model_name=settings.served_model_name or [args.model],
        lora_modules={name: anchored(path) for name, path in settings.lora_modules.items()},
        lora_resolver_cache_dir=settings.lora_resolver_cache_dir
        and anchored(settings.lora_resolver_cache_dir),
        enable_request_id_headers=False,  # the proxy always sends one
    )
    limits, ranks = Limits.of(args.limits), processes(args)
    defaults: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": ranks, "num_gpus": ranks * (args.device == "cuda")},
        "max_ongoing_requests": args.max_num_seqs + limits.waiting_requests + _SPARE,
        "request_router_config": {"request_router_class": _ROUTER},
        "graceful_shutdown_timeout_s": limits.drain_seconds,
        "health_check_period_s": 1,  # three must fail before a dead engine's replica gets no more requests
        "logging_config": {
            "log_level": settings.uvicorn_log_level.replace("trace", "debug").upper(),
            "enable_access_log": not settings.disable_uvicorn_access_log,
        },
    }
    deployment = serve.deployment(name=NAME, **defaults | options)(serve.ingress()(Replica))
    return deployment.bind(portable(args), settings)


def serve_on_ray(cluster: Cluster, args: EngineArgs, settings: Settings) -> int:
    """Serves until a signal. Returns the exit status."""
    show_notices()
    application(args, settings)  # for its refusals, before Ray starts
    if processes(args) > 1:
        from lorgnette.models.registry import open_family

        open_family(args)  # likewise
    http = _http_options(cluster, settings)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with connected(cluster.address, relay_logs=True), ExitStack() as stack:
        plan = reserve(args, cluster.replicas)
        log.info("Starting %s.", plan)
        resources = {"num_cpus": plan.cores, "num_gpus": plan.gpus}
        app = application(
            args,
            settings,
            num_replicas=plan.replicas,
            ray_actor_options=resources,
            max_constructor_retry_count=1,
        )
        try:
            _start_proxy(http, stack)
            stack.callback(serve.delete, NAME)
            serve.run(app, name=NAME)
        except RuntimeError as error:
            raise EngineError(f"Ray Serve cannot start the server: {_cause(error)}") from None
        host = f"[{http['host']}]" if ":" in http["host"] else http["host"]
        url = f"{'https' if settings.ssl_certfile else 'http'}://{host}:{http['port']}"
        with suppress(KeyboardInterrupt):
            log.info(
                "Serving %s at %s on Ray's head node.",
                (settings.served_model_name or [args.model])[0],
                url,
            )
            while NAME in serve.status().applications:
                time.sleep(2)
            raise EngineError(f"The application {NAME} was removed from Ray Serve. Start it again.")
        log.info("Finishing the open requests. A second signal exits at once.")
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(
                number, lambda number, _: os._exit(128 + number)
            )  # a local Ray ends with its parent
    return 0


def _cause(error: RuntimeError) -> str:
    """The last line of a replica's traceback, which only the deployment's status has."""
    status = serve.status().applications.get(NAME)
    text = status.deployments[NAME].message if status and NAME in status.deployments else ""
    return re.sub(r"^[\w.]+Error: ", "", (text.strip() or str(error).strip()).splitlines()[-1])


def _http_options(cluster: Cluster, settings: Settings) -> dict[str, Any]:
    if settings.uds:
        raise InputError(
            "Ray Serve cannot listen at a Unix socket. Use --host and --port in place of --uds."
        )
    if bool(settings.ssl_certfile) != bool(settings.ssl_keyfile):
        raise InputError(
            "Ray Serve needs both --ssl-certfile and --ssl-keyfile. They may name the same file."
        )
    port = settings.port
    if cluster.address is None:
        check_certificate(settings)
        with bound(settings) as listener:
            port = listener.getsockname()[1]
    elif not port:
        raise InputError("--port 0 cannot find a free port on a cluster's head node. Name one.")
    return {
        "host": settings.host or "127.0.0.1",
        "port": port,
        "root_path": settings.root_path,
        "ssl_certfile": settings.ssl_certfile and anchored(settings.ssl_certfile),
        "ssl_keyfile": settings.ssl_keyfile and anchored(settings.ssl_keyfile),
    }


def _start_proxy(http: dict[str, Any], stack: ExitStack) -> None:
    """A cluster has one Serve, whose proxy keeps the options that it started with."""
    if (client := _get_global_client(raise_if_no_controller_running=False)) is None:
        stack.callback(lambda: serve.status().applications or serve.shutdown())
        serve.start(
            proxy_location="HeadOnly", http_options=http, logging_config={"log_level": "WARNING"}
        )
    elif NAME in serve.status().applications:
        remedy = f'Stop the command that runs it, or call ray.serve.delete("{NAME}").'
        raise InputError(f"This cluster already serves an application named {NAME}. {remedy}")
    elif theirs := [
        f"--{name.replace('_', '-')} is {value!r}"
        for name in http
        if (value := getattr(client.http_config, name)) != http[name]
    ]:
        raise InputError(
            f"Ray Serve already runs on this cluster, and its {', '.join(theirs)}. Pass the same."
        )
