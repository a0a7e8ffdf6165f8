"""The options that concern the server and not its engine."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str | None = None  # None is loopback
    port: int = 8000
    uds: str | None = None
    api_key: list[str] = field(default_factory=list, repr=False)
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    root_path: str = ""
    allowed_origins: list[str] = field(default_factory=list)
    enable_request_id_headers: bool = False
    enable_prompt_tokens_details: bool = False
    uvicorn_log_level: str = "info"
    disable_uvicorn_access_log: bool = False
    served_model_name: list[str] = field(default_factory=list)
    lora_modules: dict[str, str] = field(default_factory=dict)  # paths by name
    allow_runtime_lora_updating: bool = False
    lora_resolver_cache_dir: str | None = None
