"""`lorgnette serve`: the OpenAI API, with vLLM's flags."""

import argparse
import os
from dataclasses import fields
from typing import Any

from lorgnette.cli.flags import Merge, add_ray, anything, count
from lorgnette.cluster import Cluster
from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.options import HARMLESS, REFUSED, EngineArgs
from lorgnette.server.settings import Settings

_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_SEVERAL: dict[str, Any] = {"nargs": "+"}
_SWITCH_STARTS = ("enable_", "disable_", "trust_", "skip_", "use_", "async_", "fully_")
_SERVER: dict[str, tuple[dict[str, Any], str]] = {
    "host": ({}, "the address to listen at (default: 127.0.0.1)"),
    "port": ({"type": int}, "0 picks a free one (default: 8000)"),
    "uds": ({}, "a Unix socket to listen at instead"),
    "api_key": (_SEVERAL, "keys, one of which every route but /health asks for (or VLLM_API_KEY)"),
    "ssl_keyfile": ({}, "for https"),
    "ssl_certfile": ({}, "for https"),
    "root_path": ({}, "the prefix that a proxy strips"),
    "allowed_origins": (_SEVERAL, "sites whose pages may call the server"),
    "enable_request_id_headers": (_SWITCH, "answer with X-Request-Id"),
    "enable_prompt_tokens_details": (_SWITCH, "report cached tokens in usage"),
    "uvicorn_log_level": (
        {"choices": ["critical", "error", "warning", "info", "debug", "trace"]},
        "default: info",
    ),
    "disable_uvicorn_access_log": (_SWITCH, "log no line for each request"),
    "served_model_name": (_SEVERAL, "what requests call the model (default: MODEL)"),
    "lora_modules": (_SEVERAL, "adapters, each as name=path"),
    "allow_runtime_lora_updating": (
        _SWITCH,
        "let clients load adapters (or VLLM_ALLOW_RUNTIME_LORA_UPDATING)",
    ),
    "lora_resolver_cache_dir": (
        {},
        "a folder of adapters, loaded when first named (or VLLM_LORA_RESOLVER_CACHE_DIR)",
    ),
}
_SERVER_REFUSED = {
    "middleware": "Put a proxy in front, or build a service on AsyncLLMEngine.",
    "enable_auto_tool_choice": "Ask for a JSON schema with response_format instead.",
    "trust_request_chat_template": "Pass --chat-template instead.",
}


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    summary = "Serve the OpenAI API and a web page."
    parser = commands.add_parser(
        "serve",
        help=summary,
        description=summary,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="a hub id or a folder")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags")
    add = parser.add_argument_group("server").add_argument
    for name, (kind, text) in _SERVER.items():
        add(_flag(name), help=text, **kind)
    add_ray(add, "run replicas with Ray Serve")
    add = parser.add_argument_group(
        "engine", "The keywords of the Python API; see docs/python-api.md."
    ).add_argument
    for field in fields(EngineArgs):
        add(_flag(field.name), **_kind(str(field.type)))
    # Each takes as many words as in vLLM, or it would swallow a MODEL that follows it.
    for name in sorted({*HARMLESS, *REFUSED, *_SERVER_REFUSED} - set(_SERVER)):
        words = _SEVERAL if name in ("logits_processors", "lora_target_modules") else {}
        kind = _SWITCH if name.startswith(_SWITCH_STARTS) else words | {"type": anything}
        add(_flag(name), help=argparse.SUPPRESS, **kind)
    parser.set_defaults(run=run)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _kind(annotation: str) -> dict[str, Any]:
    kinds: dict[str, dict[str, Any]] = {
        "dict": {"action": Merge, "metavar": "JSON"},
        "list": _SEVERAL | {"metavar": "TEXT"},
        "str | bool": {"nargs": "?", "const": True, "metavar": "TEXT"},
        "bool": _SWITCH,
        "int": {"type": count, "metavar": "N"},
        "float": {"type": float, "metavar": "X"},
    }
    return next((kind for word, kind in kinds.items() if word in annotation), {"metavar": "TEXT"})


def read_options(namespace: argparse.Namespace) -> tuple[EngineArgs, Settings]:
    given = {
        name: value
        for name, value in vars(namespace).items()
        if name not in ("run", "ray", "replicas")
    }
    for name, remedy in _SERVER_REFUSED.items():
        if given.pop(name, None):
            raise InputError(f"{_flag(name)} is not supported. {remedy}")
    model = given.pop("model_tag", None) or given.get(
        "model"
    )  # as in vLLM, over that of a --config file
    if not model:
        raise InputError(
            "Name the model to serve, like: lorgnette serve ibm-granite/granite-docling-258M"
        )
    settings = _from_environment() | {name: given.pop(name) for name in _SERVER if name in given}
    checks.integer("--port", settings.get("port", 0), 0, 65535)
    if not all(key.strip() for key in settings.get("api_key", ())):
        raise InputError("An API key is empty, which would lock nothing. Set it, or leave it out.")
    settings["lora_modules"] = _adapters(settings.get("lora_modules", []))
    origins = map(anything, settings.get("allowed_origins", []))  # vLLM takes one JSON list
    settings["allowed_origins"] = [
        str(site) for each in origins for site in (each if isinstance(each, list) else [each])
    ]
    return EngineArgs(**given | {"model": model}), Settings(**settings)


def _from_environment() -> dict[str, Any]:
    key, updating = (
        os.environ.get("VLLM_API_KEY"),
        os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", ""),
    )
    return {
        "api_key": [key] if key else [],
        "allow_runtime_lora_updating": updating.strip().lower() in ("1", "true"),
        "lora_resolver_cache_dir": os.environ.get("VLLM_LORA_RESOLVER_CACHE_DIR"),
    }


def _adapters(words: list[str]) -> dict[str, str]:
    paths = {}
    for word in words:
        name, _, path = word.partition("=")
        if isinstance(given := anything(word), dict):
            given = checks.mapping("--lora-modules", given, ("name", "path", "base_model_name"))
            name, path = (
                checks.text(f"The {key} in --lora-modules", given.get(key))
                for key in ("name", "path")
            )
        if not (name and path) or name in paths:
            raise InputError(
                f"--lora-modules takes name=path, each name once, got {checks.show(word)}."
            )
        paths[name] = path
    return paths


def run(namespace: argparse.Namespace) -> int:
    args, settings = read_options(namespace)
    if cluster := Cluster.of(
        getattr(namespace, "ray", False), getattr(namespace, "replicas", None), args
    ):
        from lorgnette.cluster import serve as replicated

        return replicated.run(cluster, args, settings)
    from lorgnette.server.run import serve

    return serve(args, settings)
