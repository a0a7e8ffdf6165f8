"""The path by which vLLM's scripts import the engine's options."""

from lorgnette.core.engine_args import EngineArgs

AsyncEngineArgs = EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
