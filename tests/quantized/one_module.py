"""Checkpoints that hold a few matrices and no model."""

import json

import torch

from lorgnette.checkpoints.checkpoint import Checkpoint
from lorgnette.checkpoints.quantized.schemes import read_scheme
from lorgnette.checkpoints.tensors import Tensors, weight_files
from quantized.packers import save_tensors

# No group, block or word divides either side, and bitsandbytes' blocks straddle the rows.
SHAPE = (90, 204)


def matrix(shape=SHAPE):
    """Some of its rows have one sign, so that the lowest and the highest zero point occur."""
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight[1] = weight[1].abs()
    weight[4] = -weight[4].abs()
    return weight


def scheme_of(folder, config):
    """Reads the scheme of a checkpoint with that config.json."""
    (folder / "config.json").write_text(json.dumps(config))
    return read_scheme(Checkpoint("acme/model", folder, folder, lambda: folder))


def store(folder, quantization_config, modules, renames=()):
    """Saves each module's tensors, which are given by their keys, and opens them."""
    tensors = {
        f"{module}.{key}": tensor for module in modules for key, tensor in modules[module].items()
    }
    save_tensors(tensors, folder / "model.safetensors")
    scheme = scheme_of(folder, {"quantization_config": quantization_config})
    return Tensors(weight_files(folder), renames, scheme)
