"""Builds an `Adapter` from the saved modules that were matched to a model's sites."""

from collections import defaultdict
from collections.abc import Generator, Sequence

import torch
from torch import Tensor

from lorgnette.core.adapter import AdaptableLayer, Adapter, LowRank, WeightChange
from lorgnette.core.hashing import digest, integers
from lorgnette.lora.matching import Match
from lorgnette.lora.peft import SavedModule
from lorgnette.lora.sites import Site, Sites, variants

_MIN_NORM = 1e-30  # keeps DoRA from dividing by zero where a weight has a row of zeros


def build_adapter(matches: Sequence[Match], sites: Sites) -> Generator[None, None, Adapter]:
    """Applies the matches in order and returns the adapter that they make.

    It yields after each small piece of work, so that loading can be spread between decoding steps.
    """
    changes: dict[Site, WeightChange] = defaultdict(WeightChange)
    for site, module in matches:
        _apply(changes[site], site, module)
        yield

    vision_digests = []
    decoder_digests = []
    for site in sorted(changes, key=lambda site: site.name):
        site_digest = _change_digest(site, changes[site])
        if site.part == "language model":
            decoder_digests.append(site_digest)
        else:
            vision_digests.append(site_digest)
        yield

    variant_by_layer: dict[AdaptableLayer[object], object] = {}
    for layer, variant in variants(changes):
        variant_by_layer[layer] = variant
        yield

    return Adapter(
        variants=variant_by_layer,
        vision_digest=_joint_digest(vision_digests),
        decoder_digest=_joint_digest(decoder_digests),
        changes={site.name: changes[site] for site in changes if site.name in sites.shared},
    )


def _apply(change: WeightChange, site: Site, module: SavedModule) -> None:
    """Lays a saved module on top of what earlier ones have made of its site."""
    tensors = module.tensors
    if "weight" in tensors:
        change.weight = tensors["weight"].view(site.shape)
        change.terms = []
        change.scale = None
    if "bias" in tensors:
        change.bias = tensors["bias"].float()
    if "rows" in tensors:
        _replace_rows(change, site, torch.tensor(module.row_ids), tensors["rows"].float())
    if "down" in tensors:
        down = tensors["down"].float().flatten(1)
        up = tensors["up"].float().flatten(1) * module.scaling
        change.terms.append(LowRank(down, up))
    if "up_bias" in tensors:
        earlier_bias = site.bias(change)
        change.bias = tensors["up_bias"].float() * module.scaling
        if earlier_bias is not None:
            change.bias = change.bias + earlier_bias
    if "magnitude" in tensors:
        change.scale = _dora_scale(change, site, tensors["magnitude"].float().flatten())


def _replace_rows(change: WeightChange, site: Site, row_ids: Tensor, rows: Tensor) -> None:
    """Puts new rows into the weight, and keeps the earlier low-rank terms from adding to them."""
    change.weight = site.weight(change).float().index_copy(0, row_ids, rows)
    terms = []
    for down, up in change.terms:
        # A token is one of an embedding's inputs, but one of the outputs of a head.
        if site.kind == "embedding":
            terms.append(LowRank(down.index_fill(1, row_ids, 0), up))
        else:
            terms.append(LowRank(down, up.index_fill(0, row_ids, 0)))
    change.terms = terms


def _dora_scale(change: WeightChange, site: Site, magnitude: Tensor) -> Tensor:
    """Returns the factor for each output that gives its merged weights the norm `magnitude`."""
    weight = site.weight(change).float().flatten(1)
    if site.kind == "embedding":
        weight = weight.T
    merged = weight + sum(up @ down for down, up in change.terms)
    norms: Tensor = merged.norm(dim=1)
    return magnitude / norms.clamp(min=_MIN_NORM)


def _change_digest(site: Site, change: WeightChange) -> bytes:
    tensors = [change.weight, change.scale, change.bias]
    for term in change.terms:
        tensors += [term.down, term.up]
    return digest(site.name.encode(), *map(_tensor_digest, tensors))


def _tensor_digest(tensor: Tensor | None) -> bytes:
    if tensor is None:
        return b""
    values = tensor.float().contiguous().numpy()
    return digest(integers(tensor.shape), values.data)


def _joint_digest(digests: Sequence[bytes]) -> bytes:
    """Returns one digest for several, or for none the empty one that the base model has."""
    if not digests:
        return b""
    return digest(*digests)
