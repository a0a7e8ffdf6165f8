"""`lorgnette serve`: the OpenAI API, with vLLM's flags."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorgnette.cli.flags import add_options
from lorgnette.cluster import RayOptions, require_ray
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.core.flags import add_hidden_flags, flag_of
from lorgnette.core.limits import Limits
from lorgnette.core.merging import merged
from lorgnette.core.option import declared_options
from lorgnette.core.vllm_options import VLLM_OPTIONS
from lorgnette.server.settings import TLS_RULES, Settings
from lorgnette.system.notices import show_notices

if TYPE_CHECKING:
    from lorgnette.cli.config_file import ConfigReader

_SERVER_OPTIONS = declared_options(Settings)
_RAY_OPTIONS = declared_options(RayOptions)
_ENGINE_OPTIONS = declared_options(EngineArgs)
_OPTIONS = _SERVER_OPTIONS | _RAY_OPTIONS | _ENGINE_OPTIONS


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    summary = "Serve the OpenAI API and a web page."
    parser = commands.add_parser(
        "serve",
        help=summary,
        description=summary,
        epilog=_describe_limits(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=True,  # as in vLLM, whose own log suggests --kv-cache-memory
    )
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="A hub id or a folder.")
    parser.add_argument(
        "--config", action="append", type=Path, metavar="FILE", help="A YAML file of flags."
    )
    groups = {"server": _SERVER_OPTIONS, "Ray": _RAY_OPTIONS, "engine": _ENGINE_OPTIONS}
    for title, options in groups.items():
        add_options(parser.add_argument_group(title).add_argument, options, negatable=True)
    add_hidden_flags(parser.add_argument, _OPTIONS)
    parser.set_defaults(run=run)


def _describe_limits() -> str:
    lines = ["limits, each set like --limits.choices 16:"]
    for name, declared in declared_options(Limits).items():
        lines.append(f"  {name:22}{declared.help} Default: {declared.default:,}.")
    return "\n".join(lines)


def config_reader() -> "ConfigReader":
    from lorgnette.cli.config_file import ConfigReader  # Only a config needs YAML.

    kinds = {name: each.kind for name, each in (VLLM_OPTIONS | _OPTIONS).items()}
    protecting = frozenset(name for name, declared in _OPTIONS.items() if declared.protects)
    return ConfigReader(kinds, protecting)


def read_options(namespace: argparse.Namespace) -> tuple[EngineArgs, Settings, RayOptions]:
    """The command line wins over a --config file, and both win over the environment."""
    flags = dict(vars(namespace))
    del flags["run"]
    given: dict[str, Any] = {}
    for path in flags.pop("config", []):
        given = merged(given, config_reader().read_file(path))
    if "model_tag" in flags:
        flags["model"] = flags.pop("model_tag")
    return sort_options(merged(given, flags))


def sort_options(given: dict[str, Any]) -> tuple[EngineArgs, Settings, RayOptions]:
    """Hands each of the flags' values to the class that declares it."""
    given = dict(given)
    server = {name: given.pop(name) for name in _SERVER_OPTIONS if name in given}
    ray = RayOptions(**{name: given.pop(name) for name in _RAY_OPTIONS if name in given})
    if not given.get("model"):
        raise InputError(
            "Name the model to serve, like: lorgnette serve ibm-granite/granite-docling-258M"
        )
    settings = Settings(**_environment_settings(server) | server)
    if ray.ray:
        refuse_tls_beyond_ray(settings)
    return EngineArgs(**given), settings, ray


def refuse_tls_beyond_ray(settings: Settings) -> None:
    """On Ray it is Ray Serve's proxy that ends TLS, and it takes only a certificate and its key."""
    for name in TLS_RULES:
        if getattr(settings, name):
            raise InputError(
                f"Ray Serve cannot apply {flag_of(name)}. End TLS at a proxy in front of it."
            )


def _environment_settings(given: dict[str, Any]) -> dict[str, Any]:
    updating = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "")
    settings: dict[str, Any] = {
        "allow_runtime_lora_updating": updating.strip().lower() in ("1", "true"),
        "lora_resolver_cache_dir": os.environ.get("VLLM_LORA_RESOLVER_CACHE_DIR"),
    }
    key = os.environ.get("VLLM_API_KEY")
    if key is not None and "api_key" not in given:
        if not key.strip():
            raise InputError(
                "VLLM_API_KEY is set but empty, which would lock nothing. "
                "Give it a value, or unset it to serve without a key."
            )
        settings["api_key"] = [key]
    return settings


def run(namespace: argparse.Namespace) -> int:
    show_notices()
    args, settings, ray_options = read_options(namespace)
    # These imports take seconds, which --help and a refusal should not wait for.
    if not ray_options.ray:
        from lorgnette.server.run import serve

        return serve(args, settings)
    require_ray("ray.serve", args)
    from lorgnette.cluster.serve import serve_on_ray

    return serve_on_ray(ray_options, args, settings)
