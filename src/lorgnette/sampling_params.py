"""vLLM's import path for these names."""

from lorgnette.core.beam_params import BeamSearchParams
from lorgnette.core.sampling import (
    RepetitionDetectionParams,
    RequestOutputKind,
    SamplingParams,
)
from lorgnette.core.structured_outputs import StructuredOutputsParams

__all__ = [
    "BeamSearchParams",
    "RepetitionDetectionParams",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]
