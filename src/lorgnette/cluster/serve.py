"""The server as a Ray Serve application, each of whose replicas has an engine of its own."""

import logging
import os
import re
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import FrameType
from typing import Any

import ray
from ray import serve

from lorgnette.cluster import RayOptions
from lorgnette.cluster.placement import absolute_if_path, count_processes, with_absolute_paths
from lorgnette.cluster.ray_internals import running_http_options
from lorgnette.cluster.session import apply_reservation, connected, plan_on_cluster
from lorgnette.core.device_default import for_device
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import EngineError, InputError
from lorgnette.core.limits import Limits
from lorgnette.server.hosts import check_allowed_hosts
from lorgnette.server.listener import check_certificate, listening
from lorgnette.server.settings import Settings

log = logging.getLogger(__name__)

NAME = "lorgnette"  # of the application, and of its deployment
_LOOPBACK = "127.0.0.1"
# Serve's default router would fill the replicas on the proxy's node, thousands of requests deep,
# before it used any other.
_ROUTER = "ray.serve.experimental.round_robin_router.RoundRobinRouter"
# Serve lets this many requests more through than our guard does, so that it is our guard that
# refuses them, with a message.
_SPARE_REQUESTS = 64
# A replica whose engine has died gets requests until three health checks have failed.
_HEALTH_CHECK_SECONDS = 1
_STATUS_SECONDS = 2


class Replica:
    def __init__(self, args: EngineArgs, settings: Settings) -> None:
        from lorgnette.server.service import Service  # Only a replica needs torch.

        if ray.util.get_node_ip_address() == _LOOPBACK:
            from lorgnette.cluster.local import confine_replica

            confine_replica()
        self._service = Service(apply_reservation(args), settings)

    def __serve_build_asgi_app__(self) -> Any:
        from lorgnette.server.app import build_app

        return build_app(self._service)

    async def check_health(self) -> None:
        self._service.client.check()

    def __del__(self) -> None:
        with suppress(AttributeError):  # The model never loaded.
            self._service.shutdown()


def application(args: EngineArgs, settings: Settings, **options: Any) -> serve.Application:
    """`options` are those of `serve.deployment`, and replace our defaults."""
    _check_settings(settings)
    resolver = settings.lora_resolver_cache_dir
    settings = replace(
        settings,
        served_model_name=settings.served_model_name or [args.model],
        lora_modules={name: absolute_if_path(path) for name, path in settings.lora_modules.items()},
        lora_resolver_cache_dir=_absolute_or_none(resolver),
        enable_request_id_headers=False,  # Ray's proxy always sends one.
    )
    limits = Limits.of(args.limits)
    processes = count_processes(args)
    gpus = processes if args.device == "cuda" else 0
    # With "auto", `options` may yet give the replicas a GPU, so this takes the higher default.
    max_num_seqs = for_device(args.max_num_seqs, gpu=args.device != "cpu")
    defaults: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": processes, "num_gpus": gpus},
        "max_ongoing_requests": max_num_seqs + limits.waiting_requests + _SPARE_REQUESTS,
        "request_router_config": {"request_router_class": _ROUTER},
        "graceful_shutdown_timeout_s": limits.drain_seconds,
        "health_check_period_s": _HEALTH_CHECK_SECONDS,
        "logging_config": {
            "log_level": settings.uvicorn_log_level.replace("trace", "debug").upper(),
            "enable_access_log": not settings.disable_uvicorn_access_log,
        },
    }
    deployment = serve.deployment(name=NAME, **defaults | options)(serve.ingress()(Replica))
    return deployment.bind(with_absolute_paths(args), settings)


def serve_on_ray(ray_options: RayOptions, args: EngineArgs, settings: Settings) -> int:
    """Serves until a signal comes. Returns the exit status."""
    # All that can be refused is refused before Ray starts, which takes long.
    _check_settings(settings)
    if count_processes(args) > 1:
        from lorgnette.models.registry import open_family

        open_family(args)  # This refuses a split that the model's heads or layers do not allow.
    http_options = _http_options(ray_options, settings)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with connected(ray_options.address, relay_logs=True), ExitStack() as stack:
        plan = plan_on_cluster(args, ray_options.replicas)
        log.info("Starting %s.", plan)
        app = application(
            args,
            settings,
            num_replicas=plan.replicas,
            ray_actor_options={"num_cpus": plan.cores, "num_gpus": plan.gpus},
            max_constructor_retry_count=1,
        )
        try:
            _start_proxy(http_options, stack)
            stack.callback(serve.delete, NAME)
            serve.run(app, name=NAME)
        except RuntimeError as error:
            raise EngineError(f"Ray Serve cannot start the server: {_cause(error)}") from None
        with suppress(KeyboardInterrupt):
            model_name = (settings.served_model_name or [args.model])[0]
            log.info("Serving %s at %s on Ray's head node.", model_name, _url(http_options))
            while NAME in serve.status().applications:
                time.sleep(_STATUS_SECONDS)
            raise EngineError(f"The application {NAME} was removed from Ray Serve. Start it again.")
        log.info("Finishing the open requests. A second signal exits at once.")
        signal.signal(signal.SIGINT, _exit_at_once)
        signal.signal(signal.SIGTERM, _exit_at_once)
    return 0


def _exit_at_once(signal_number: int, frame: FrameType | None) -> None:
    os._exit(128 + signal_number)  # A local Ray ends with its parent.


def _check_settings(settings: Settings) -> None:
    check_allowed_hosts(settings)
    if settings.allow_runtime_lora_updating:
        raise InputError(
            "--allow-runtime-lora-updating would reach only one of Ray's replicas. "
            "Use --lora-modules or --lora-resolver-cache-dir."
        )


def _absolute_or_none(path: str | None) -> str | None:
    return absolute_if_path(path) if path else None


def _cause(error: RuntimeError) -> str:
    """The last line of a replica's traceback, which only the deployment's status has."""
    text = ""
    status = serve.status().applications.get(NAME)
    if status is not None and NAME in status.deployments:
        text = status.deployments[NAME].message.strip()
    last_line = (text or str(error).strip()).splitlines()[-1]
    return re.sub(r"^[\w.]+Error: ", "", last_line)


def _http_options(ray_options: RayOptions, settings: Settings) -> dict[str, Any]:
    if settings.uds:
        raise InputError(
            "Ray Serve cannot listen at a Unix socket. Use --host and --port in place of --uds."
        )
    if bool(settings.ssl_certfile) != bool(settings.ssl_keyfile):
        raise InputError(
            "Ray Serve needs both --ssl-certfile and --ssl-keyfile. They may name the same file."
        )
    port = settings.port
    if ray_options.address is None:
        # The head node will be this machine, so the certificate and the port can be tried now.
        check_certificate(settings)
        with listening(settings) as listener:
            port = listener.getsockname()[1]
    elif port == 0:
        raise InputError("--port 0 cannot find a free port on a cluster's head node. Name one.")
    return {
        "host": settings.host or _LOOPBACK,
        "port": port,
        "root_path": settings.root_path,
        "ssl_certfile": _absolute_or_none(settings.ssl_certfile),
        "ssl_keyfile": _absolute_or_none(settings.ssl_keyfile),
    }


def _url(http_options: dict[str, Any]) -> str:
    scheme = "https" if http_options["ssl_certfile"] else "http"
    host = http_options["host"]
    if ":" in host:
        host = f"[{host}]"
    return f"{scheme}://{host}:{http_options['port']}"


def _start_proxy(http_options: dict[str, Any], stack: ExitStack) -> None:
    """A cluster has only one Ray Serve, whose proxy keeps the options that it started with."""
    running = running_http_options()
    if running is None:
        stack.callback(_shut_down_if_unused)
        logging_config = {"log_level": "WARNING"}
        serve.start("HeadOnly", http_options=http_options, logging_config=logging_config)
        return
    if NAME in serve.status().applications:
        raise InputError(
            f"This cluster already serves an application named {NAME}. "
            f'Stop the command that runs it, or call ray.serve.delete("{NAME}").'
        )
    differences = [
        f"--{name.replace('_', '-')} is {running[name]!r}"
        for name, value in http_options.items()
        if running[name] != value
    ]
    if differences:
        raise InputError(
            f"Ray Serve already runs on this cluster, and its {', '.join(differences)}. "
            "Pass the same."
        )


def _shut_down_if_unused() -> None:
    if not serve.status().applications:
        serve.shutdown()
