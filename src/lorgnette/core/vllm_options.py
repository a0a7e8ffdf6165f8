"""The answer to each of vLLM's flags and keywords that we do not declare as an option of ours.

`EngineArgs` and the server's `Settings` declare those that are honoured under vLLM's own name.
"""

from lorgnette.core.compat.harmless import HARMLESS, Harmless
from lorgnette.core.compat.refused import REFUSED
from lorgnette.core.compat.renamed import RENAMED, Renamed
from lorgnette.core.option import Unsupported

__all__ = ["HARMLESS", "REFUSED", "RENAMED", "VLLM_OPTIONS"]

VLLM_OPTIONS: dict[str, Renamed | Harmless | Unsupported] = {**RENAMED, **HARMLESS, **REFUSED}
