"""The options that concern the server and not its engine."""

import json
import logging
import re
from dataclasses import dataclass
from typing import Any

from lorgnette.core import checks
from lorgnette.core.answer_markers import TOOL_CALL_PARSERS
from lorgnette.core.errors import InputError
from lorgnette.core.flags import flag_of
from lorgnette.core.option import (
    Choice,
    Dict,
    Integer,
    Kind,
    ListOf,
    Switch,
    Text,
    check_options,
    option,
)

log = logging.getLogger(__name__)

_HTTP_TOKEN = re.compile(r"[\w!#$%&*+.^|~-]+")  # a method, a header's name, or *
# The last only tells how the weights of experts are laid out, and no model here has experts.
_LORA_MODULE_KEYS = ("name", "path", "base_model_name", "is_3d_lora_weight")
# What https demands of a client, beyond trusting the certificate.
TLS_RULES = ("ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers")


def _check_port(name: str, value: object) -> int:
    return checks.integer("--port", value, 0, 65535)


def _check_api_keys(name: str, value: object) -> list[str]:
    keys = checks.items(name, value)
    if not all(key.strip() for key in keys):
        raise InputError("An API key is empty, which would lock nothing. Set it, or leave it out.")
    return keys


def _check_pem_path(name: str, value: object) -> str:
    if not value:
        raise InputError(f"{name} is empty, which would turn https off. Set it, or leave it out.")
    return Text().check(name, value)


def _check_filled(name: str, value: object) -> str:
    if not value:
        raise InputError(f"{name} is empty, which would protect nothing. Set it, or leave it out.")
    return Text().check(name, value)


def _check_names(name: str, value: object) -> list[str]:
    """Takes a list, which is one word of JSON on the command line, or a single name."""
    names = [value] if isinstance(value, str) else checks.items(name, value)
    for each in names:
        if not _HTTP_TOKEN.fullmatch(checks.text(f"each of {name}", each)):
            raise InputError(
                f"""{flag_of(name)} takes a JSON list, like '["a", "b"]', """
                f"got {checks.show(each)}."
            )
    return names


def _check_origins(name: str, value: object) -> list[str]:
    origins = []
    for word in checks.items(name, value):
        listed = _json_or_none(word)  # vLLM takes one JSON list.
        origins += listed if isinstance(listed, list) else [word]
    return [str(origin) for origin in origins]


def _check_lora_modules(name: str, value: object) -> dict[str, str]:
    """Takes words like name=path, or JSON objects with a name and a path."""
    if isinstance(value, dict):
        return value  # They have been read already.
    paths = {}
    for word in checks.items(name, value):
        described = _json_or_none(word)
        if isinstance(described, dict):
            checks.mapping("--lora-modules", described, _LORA_MODULE_KEYS)
            adapter = checks.text("The name in --lora-modules", described.get("name"))
            path = checks.text("The path in --lora-modules", described.get("path"))
        else:
            adapter, _, path = word.partition("=")
        if not adapter or not path or adapter in paths:
            raise InputError(
                f"--lora-modules takes name=path, each name once, got {checks.show(word)}."
            )
        paths[adapter] = path
    return paths


def _check_effort_map(name: str, value: object) -> dict[str, str]:
    efforts = checks.mapping(name, value)
    return {effort: checks.text(f"each value of {name}", efforts[effort]) for effort in efforts}


def _json_or_none(word: str) -> Any:
    try:
        return json.loads(word)
    except ValueError:
        return None


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str | None = option(None, Text(), "The address to listen at. Default: 127.0.0.1.")
    port: int = option(8000, Integer(), "0 picks a free one.", check=_check_port)
    uds: str | None = option(None, Text("PATH"), "A Unix socket to listen at instead.")
    api_key: list[str] = option(
        [],
        ListOf(Text("KEY")),
        "Every route but /health asks for one of these. Default: VLLM_API_KEY.",
        check=_check_api_keys,
        protects=True,
        secret=True,
    )
    ssl_keyfile: str | None = option(
        None, Text("PATH"), "The private key, for https.", check=_check_pem_path, protects=True
    )
    ssl_certfile: str | None = option(
        None, Text("PATH"), "The certificate, for https.", check=_check_pem_path, protects=True
    )
    ssl_ca_certs: str | None = option(
        None,
        Text("PATH"),
        "The authorities that sign clients' certificates.",
        check=_check_filled,
        protects=True,
    )
    ssl_cert_reqs: int = option(
        0,
        Integer(0, 2),
        "2 demands a client's certificate, and 1 checks one if sent.",
        protects=True,
    )
    ssl_ciphers: str | None = option(
        None,
        Text("LIST"),
        "The ciphers of TLS 1.2, in OpenSSL's notation.",
        check=_check_filled,
        protects=True,
    )
    root_path: str = option("", Text("PREFIX"), "The prefix that a proxy strips.")
    allowed_origins: list[str] = option(
        [], ListOf(Text("SITE")), "Sites whose pages may call the server.", check=_check_origins
    )
    allowed_methods: list[str] = option(
        ["*"],
        Kind(),
        "A JSON list of the methods that those pages may use.",
        check=_check_names,
        protects=True,
    )
    allowed_headers: list[str] = option(
        ["*"],
        Kind(),
        "A JSON list of the headers that they may send.",
        check=_check_names,
        protects=True,
    )
    allow_credentials: bool = option(False, Switch(), "Let those pages send cookies.")
    disable_fastapi_docs: bool = option(False, Switch(), "Do not serve /openapi.json.")
    allowed_hosts: list[str] = option(
        [], ListOf(Text("NAME")), "More host names by which a browser may reach a keyless server."
    )
    enable_auto_tool_choice: bool = option(
        False, Switch(), "Let the model decide whether to call a tool. Needs --tool-call-parser."
    )
    tool_call_parser: str | None = option(
        None, Choice(*TOOL_CALL_PARSERS), "The form in which the model writes tool calls."
    )
    exclude_tools_when_tool_choice_none: bool = option(
        False, Switch(), 'Leave the tools out of the prompt when tool_choice is "none".'
    )
    trust_request_chat_template: bool = option(
        False, Switch(), "Let a request bring its own chat_template."
    )
    trust_request_mm_kwargs: bool = option(
        True, Switch(), "Let a request set mm_processor_kwargs, within the server's own cost."
    )
    chat_template_content_format: str = option(
        "auto",
        Choice("auto", "string", "openai"),
        "Whether the template is given a message's content as a string or as a list of parts.",
    )
    reasoning_effort_map: dict[str, str] = option(
        {}, Dict(), "The template's name for each reasoning_effort.", check=_check_effort_map
    )
    max_tokenize_tokens: int | None = option(
        None, Integer(-1), "The most tokens that /tokenize gives; 0 and -1 set no limit."
    )
    response_role: str = option("assistant", Text("ROLE"), "The role of a chat's answer.")
    return_tokens_as_token_ids: bool = option(
        False, Switch(), 'Name tokens like "token_id:42" in logprobs, unless a request says not to.'
    )
    enable_force_include_usage: bool = option(False, Switch(), "Report usage in every chunk.")
    enable_tokenizer_info_endpoint: bool = option(False, Switch(), "Serve /tokenizer_info.")
    enable_request_id_headers: bool = option(False, Switch(), "Answer with X-Request-Id.")
    enable_prompt_tokens_details: bool = option(False, Switch(), "Report cached tokens in usage.")
    enable_per_request_metrics: bool = option(False, Switch(), "Report timings in a response.")
    uvicorn_log_level: str = option(
        "info",
        Choice("critical", "error", "warning", "info", "debug", "trace"),
        "How much the HTTP server logs.",
    )
    disable_uvicorn_access_log: bool = option(False, Switch(), "Log no line for each request.")
    served_model_name: list[str] = option(
        [], ListOf(Text("NAME")), "What requests call the model. Default: MODEL."
    )
    lora_modules: dict[str, str] = option(
        {}, ListOf(Text("NAME=PATH")), "The adapters to serve.", check=_check_lora_modules
    )
    allow_runtime_lora_updating: bool = option(
        False, Switch(), "Let clients load adapters. Default: VLLM_ALLOW_RUNTIME_LORA_UPDATING."
    )
    lora_resolver_cache_dir: str | None = option(
        None,
        Text("DIR"),
        "Adapters to load when first named. Default: VLLM_LORA_RESOLVER_CACHE_DIR.",
    )

    def __post_init__(self) -> None:
        if self.tool_call_parser == "":
            object.__setattr__(self, "tool_call_parser", None)
        check_options(self)
        self._check_tls()
        if self.enable_auto_tool_choice and self.tool_call_parser is None:
            raise InputError(
                "--enable-auto-tool-choice needs --tool-call-parser. "
                f"Name one of {', '.join(TOOL_CALL_PARSERS)}."
            )

    def _check_tls(self) -> None:
        for name in TLS_RULES:
            if getattr(self, name) and not self.ssl_certfile:
                raise InputError(
                    f"{flag_of(name)} protects nothing without https. Pass --ssl-certfile too."
                )
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise InputError(
                "--ssl-cert-reqs has nothing to check clients against. Pass --ssl-ca-certs too."
            )
        if self.ssl_ca_certs and not self.ssl_cert_reqs:
            log.warning("No client is asked for a certificate. For that, pass --ssl-cert-reqs 2.")
