"""Finds the quantized modules among a checkpoint's tensors.

The tensors decide which modules are quantized. A config also lists those that are not, but often
under another library's names, or not at all when the tool saw only the decoder.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from safetensors import safe_open

from lorgnette.checkpoints.quantized.schemes import Scheme
from lorgnette.checkpoints.quantized.stored import FLOAT_DTYPES, Shape, StoredModule
from lorgnette.checkpoints.quantized.unpacked import Unpacked

# The keys of packed values that a module has instead of a `weight`.
PACKED_KEYS = ("qweight", "weight_packed")


@dataclass(frozen=True)
class QuantizedModule:
    scheme: Scheme
    stored: StoredModule

    def check(self, shape: Shape) -> int:
        """Checks the headers against (outputs, inputs), and returns the bits of a weight."""
        for key in PACKED_KEYS:
            if key in self.stored and "weight" in self.stored:
                raise self.stored.damaged("weight", f"is stored beside a {key}")
        return self.scheme.check(self.stored, shape)

    def unpack(self, shape: Shape) -> Unpacked:
        return self.scheme.unpack(self.stored, shape)


def gather_modules(
    files: Mapping[str, safe_open], scheme: Scheme
) -> dict[str, safe_open | QuantizedModule]:
    """Takes the file of each tensor, and puts one `X.weight` in place of a quantized module's."""
    sources: dict[str, safe_open | QuantizedModule] = {}
    files_by_module: dict[str, dict[str, safe_open]] = defaultdict(dict)
    for name, file in files.items():
        key = _key_among(name, ("weight", *scheme.keys))
        if key is not None:
            files_by_module[name.removesuffix(f".{key}")][key] = file
        elif _key_among(name, scheme.unapplied_keys) is None:
            sources[name] = file

    for name, module_files in files_by_module.items():
        module = StoredModule(name, module_files)
        if list(module_files) == ["weight"] and module.dtype("weight") in FLOAT_DTYPES:
            sources[f"{name}.weight"] = module_files["weight"]
        else:
            sources[f"{name}.weight"] = QuantizedModule(scheme, module)
    return sources


def is_filler_bias(name: str, sources: Mapping[str, safe_open | QuantizedModule]) -> bool:
    """Tells whether a bias may be no part of the model.

    AutoGPTQ gave every module that it quantized a bias, of zeros if the module had none.
    """
    if not name.endswith(".bias"):
        return False
    module = sources.get(name.removesuffix("bias") + "weight")
    if not isinstance(module, QuantizedModule) or module.scheme.method != "gptq":
        return False
    file = sources[name]
    return not isinstance(file, QuantizedModule) and not file.get_tensor(name).any()


def _key_among(name: str, keys: Sequence[str]) -> str | None:
    return next((key for key in keys if name.endswith(f".{key}")), None)
