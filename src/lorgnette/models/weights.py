"""From a family to its weights."""

from collections.abc import Callable
from functools import partial

from lorgnette.checkpoints.dummy import DummyTensors
from lorgnette.checkpoints.tensors import Tensors, weight_files
from lorgnette.layers.decoder import Decoder
from lorgnette.layers.loader import Loader
from lorgnette.layers.quantization import DEFAULT_QUANTIZATION, Quantization
from lorgnette.layers.shard import Shard
from lorgnette.lora.sites import Sites
from lorgnette.models.family import Family, Model
from lorgnette.ops.interface import Ops
from lorgnette.ops.reference import Reference


def open_tensors(family: Family, *, dummy: bool = False) -> Callable[[], Tensors | DummyTensors]:
    """Fetches the weights. Returns a function that opens them, also in another process."""
    if dummy:
        return DummyTensors
    files = weight_files(family.checkpoint.fetch_weights())
    return partial(Tensors, files, family.renames, family.scheme)


def list_sites(family: Family, tensors: Tensors | DummyTensors | None = None) -> Sites:
    """Returns the sites of the whole model, reading only the headers of its tensors.

    It refuses a checkpoint with a missing, misshapen or leftover tensor.
    """
    if tensors is None:
        tensors = open_tensors(family)()
    sites = Sites(renames=family.renames)
    # Layers without weights never ask anything of their backend, so any will do.
    loader = Loader(tensors, Reference(), sites, with_weights=False)
    model = _build_model(family, loader, Shard(family.decoder), sites)
    loader.refuse_leftovers()
    return model.sites


def load_model(
    family: Family,
    ops: Ops,
    tensors: Tensors | DummyTensors | None = None,
    shard: Shard | None = None,
    quantization: Quantization = DEFAULT_QUANTIZATION,
) -> Model:
    """Loads the whole model, or with `shard` the part of it that the first process holds."""
    if tensors is None:
        tensors = open_tensors(family)()
    if shard is None:
        shard = Shard(family.decoder)
    # Adapters are fitted to the whole model in this process, so it starts with every site. The
    # layers that it loads register theirs again, and those of other processes stay without owner.
    sites = list_sites(family, tensors)
    return _build_model(family, Loader(tensors, ops, sites, quantization), shard, sites)


def _build_model(family: Family, loader: Loader, shard: Shard, sites: Sites) -> Model:
    decoder = Decoder(loader, family.decoder_name, shard)
    vision = family.load_vision(loader)
    return Model(decoder, vision, sites)
