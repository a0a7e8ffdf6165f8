"""How a checkpoint says that it is quantized."""

from collections.abc import Callable
from typing import Protocol

from lorgnette.checkpoints.checkpoint import Checkpoint
from lorgnette.checkpoints.quantized.awq import Awq
from lorgnette.checkpoints.quantized.bitsandbytes import read_bitsandbytes
from lorgnette.checkpoints.quantized.compressed_tensors import CompressedTensors
from lorgnette.checkpoints.quantized.fp8 import Fp8
from lorgnette.checkpoints.quantized.gptq import Gptq
from lorgnette.checkpoints.quantized.settings import Settings
from lorgnette.checkpoints.quantized.stored import Shape, StoredModule
from lorgnette.checkpoints.quantized.unpacked import Unpacked


class Scheme(Protocol):
    """A way to store a matrix. It is plain data, so that it can be sent to another process."""

    @property
    def method(self) -> str:
        """vLLM's word for it: awq, gptq, compressed-tensors, fp8 or bitsandbytes."""

    @property
    def description(self) -> str:
        """A phrase for the log, such as "AWQ, 4 bits in groups of 128"."""

    @property
    def keys(self) -> tuple[str, ...]:
        """The tensors that a quantized module may have beside its `weight`, or in its place."""

    @property
    def unapplied_keys(self) -> tuple[str, ...]:
        """The tensors that we do without. If there are any, the description says so."""

    def check(self, module: StoredModule, shape: Shape) -> int:
        """Checks the headers against (outputs, inputs), and returns the bits of a weight."""

    def unpack(self, module: StoredModule, shape: Shape) -> Unpacked:
        """Reads a module that `check` has accepted, and refuses damaged values."""


_READERS: dict[str, Callable[[Settings], Scheme]] = {
    "awq": Awq.from_settings,
    "gptq": Gptq.from_settings,
    "compressed-tensors": CompressedTensors.from_settings,
    "compressed_tensors": CompressedTensors.from_settings,
    "fp8": Fp8.from_settings,
    "fbgemm_fp8": Fp8.from_settings,
    "bitsandbytes": read_bitsandbytes,
}
# Configs from before `quant_method` are known by a key that only one method has.
_METHOD_BY_KEY = {
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "w_bit": "awq",
    "zero_point": "awq",
    "desc_act": "gptq",
    "damp_percent": "gptq",
    "sym": "gptq",
    "config_groups": "compressed-tensors",
    "sparsity_config": "compressed-tensors",
}
# AutoGPTQ and AutoAWQ wrote their settings in these files, at first instead of in config.json.
_METHOD_BY_FILE = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def read_scheme(checkpoint: Checkpoint) -> Scheme | None:
    """Returns None for a checkpoint of floats, and refuses a scheme that cannot be read."""
    settings = _settings_in_config(checkpoint)
    in_file = _settings_in_file(checkpoint)
    if settings is None:
        settings = in_file
    if settings is None:
        _refuse_modelopt(checkpoint)
        return None

    method = _method(settings)
    if method is None:
        raise settings.unsupported("a quantization_config that names no quant_method")
    if method not in _READERS:
        raise settings.unsupported(f"quant_method {method!r}")
    # transformers keeps only the settings that it knows, so the tool's own file may have more.
    if in_file is not None and _method(in_file) == method:
        settings = Settings(checkpoint.name, in_file.values | settings.values)
    return _READERS[method](settings)


def _method(settings: Settings) -> str | None:
    named = settings.get("quant_method", "method")
    if named is not None:
        return str(named).lower()
    implied = (method for key, method in _METHOD_BY_KEY.items() if key in settings.values)
    return next(implied, None)


def _settings_in_config(checkpoint: Checkpoint) -> Settings | None:
    """A tool that quantizes the decoder alone leaves its settings in the decoder's section."""
    config = checkpoint.config
    sections = [config, config.get("text_config"), config.get("llm_config"), *config.values()]
    for section in sections:
        if not isinstance(section, dict):
            continue
        # The second is what early releases of compressed-tensors called it.
        for key in ("quantization_config", "compression_config"):
            if section.get(key):
                return Settings(checkpoint.name, section).section(key)
    return None


def _settings_in_file(checkpoint: Checkpoint) -> Settings | None:
    for file, usual_method in _METHOD_BY_FILE.items():
        settings = Settings(checkpoint.name, checkpoint.read(file))
        # Exports to ONNX leave a file of the same name beside weights in floats. It has no bits.
        if settings.get("bits", "w_bit") is not None:
            method = _method(settings) or usual_method
            return Settings(checkpoint.name, settings.values | {"quant_method": method})
    return None


def _refuse_modelopt(checkpoint: Checkpoint) -> None:
    settings = Settings(checkpoint.name, checkpoint.read("hf_quant_config.json"))
    algorithm = settings.section("quantization").get("quant_algo")
    if algorithm is not None:
        raise settings.unsupported(f"ModelOpt's {algorithm} (hf_quant_config.json)")
