"""Hands a checkpoint's tensors to the layers, and registers the sites where adapters attach."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Self
from weakref import WeakValueDictionary

from torch import Tensor

from lorgnette.checkpoints.dummy import DummyTensors
from lorgnette.checkpoints.tensors import Tensors
from lorgnette.core.adapter import AdaptableLayer
from lorgnette.core.errors import CheckpointError
from lorgnette.core.four_bit import FourBitWeight
from lorgnette.core.rounding import Rounding
from lorgnette.layers.quantization import DEFAULT_QUANTIZATION, Quantization
from lorgnette.lora.sites import Part, Site, SiteKind, Sites
from lorgnette.ops.interface import Ops

_LEFTOVERS_NAMED = 5  # the most tensors that a message lists


class Loader:
    """What every layer is built with.

    Unless `with_weights`, the layers register their sites but read no tensor, and so cannot run.
    """

    def __init__(
        self,
        tensors: Tensors | DummyTensors,
        ops: Ops,
        sites: Sites,
        quantization: Quantization = DEFAULT_QUANTIZATION,
        *,
        with_weights: bool = True,
    ) -> None:
        self.ops = ops
        self.quantization = quantization
        self.with_weights = with_weights
        self._tensors = tensors
        self._sites = sites
        self._part: Part = "language model"
        self._weights_in_memory: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
        # The tensors that no site has taken yet. Older releases of transformers also saved the
        # rope frequencies, which need no site because they follow from the config.
        self._leftovers = {
            name for name in tensors.names if not name.endswith("rotary_emb.inv_freq")
        }

    def of(self, part: Part) -> Self:
        """Returns a view of this loader whose sites belong to another part of the model."""
        view = copy.copy(self)
        view._part = part
        return view

    def site(
        self,
        owner: AdaptableLayer[object],
        kind: SiteKind,
        name: str,
        shape: tuple[int, ...],
        *,
        bias: bool = False,
        tied_to: str | None = None,
        tied_head: str | None = None,
        rounding: Rounding | None = None,
    ) -> Site:
        """Registers a module as a site, after checking its tensors by their headers.

        `tied_to` names the module to take the weight from if the checkpoint stores it only once.
        `tied_head` does the same for an embedding, since some savers keep the head in its place.
        `rounding` makes a 4-bit matrix of its floats.
        """
        weight_name = name if kind == "parameter" else f"{name}.weight"
        is_borrowed = tied_to is not None and not self._stores(name)
        if is_borrowed:
            weight_name = f"{tied_to}.weight"
            stored_name = self._stored_name_of_tied_head(name, weight_name)
        elif tied_head is not None and not self._stores(name) and self._stores(tied_head):
            weight_name = f"{tied_head}.weight"
            wrapper = self._stored_name_of_module(weight_name).removesuffix(tied_head)
            stored_name = f"{wrapper}model.embed_tokens"
        else:
            stored_name = self._stored_name_of_module(weight_name)

        read_bias = None
        if bias:
            self._take(f"{name}.bias", shape[:1])
            read_bias = partial(self._tensors.read, f"{name}.bias", shape[:1])
        self._take(weight_name, shape)
        read_weight = partial(
            _read_weight, self._tensors, self._weights_in_memory, weight_name, shape
        )
        read_four_bit: Callable[[], FourBitWeight | None] = _no_four_bits
        if rounding is not None:
            read_four_bit = partial(_read_and_round, read_weight, rounding)
        elif self.quantization.keeps_four_bits and not is_borrowed:
            # A borrowed weight is left out because only a matrix of floats can give its rows back.
            read_four_bit = partial(self._tensors.read_four_bit, weight_name, shape)

        site = Site(
            name=name,
            part=self._part,
            kind=kind,
            shape=shape,
            owner=owner if self.with_weights else None,
            read_weight=read_weight,
            read_bias=read_bias,
            read_four_bit=read_four_bit,
            tied_to=tied_to,
            stored_name=stored_name,
        )
        self._sites.by_name[name] = site
        return site

    def have_same_floats(self, first_name: str, second_name: str) -> bool:
        """Tells whether two sites have equal weights, and the second is not kept in 4 bits."""
        first = self._sites.by_name[first_name]
        second = self._sites.by_name[second_name]
        return second.read_four_bit() is None and first.read_weight().equal(second.read_weight())

    def skip(self, *modules: str) -> None:
        """Notes modules that the checkpoint has, and adapters may have, but that never run."""
        self._sites.unused.update(modules)

    def refuse_leftovers(self) -> None:
        """Refuses a checkpoint with a tensor that no site has taken and that was not skipped."""
        unexpected = [name for name in self._leftovers if not self._sites.is_unused(name)]
        if not unexpected:
            return
        stored_names = sorted({self._tensors.stored_name(name) for name in unexpected})
        listing = ", ".join(stored_names[:_LEFTOVERS_NAMED])
        if len(stored_names) > _LEFTOVERS_NAMED:
            listing += f" and {len(stored_names) - _LEFTOVERS_NAMED} more"
        raise CheckpointError(
            f"The model has no place for tensor {listing}. "
            "Check that the weights belong to this config.json."
        )

    def _stores(self, module: str) -> bool:
        return f"{module}.weight" in self._tensors.names

    def _take(self, name: str, shape: tuple[int, ...]) -> None:
        self._tensors.check(name, shape)
        self._leftovers.discard(name)

    def _stored_name_of_module(self, weight_name: str) -> str:
        """Returns what the files call a weight's module, or "" if it is a bare parameter there."""
        stored_name = self._tensors.stored_name(weight_name)
        if not stored_name.endswith(".weight"):
            return ""
        return stored_name.removesuffix(".weight")

    def _stored_name_of_tied_head(self, head_name: str, embedding_weight_name: str) -> str:
        """Returns what the files would call a head that they leave out.

        It lies beside the decoder's `model`: `llm.model.embed_tokens` implies `llm.lm_head`.
        """
        stored_embedding = self._tensors.stored_name(embedding_weight_name)
        if ".model." not in stored_embedding:
            return head_name
        wrapper = stored_embedding.split(".model.")[0]
        return f"{wrapper}.{head_name}"


def _no_four_bits() -> None:
    return None


def _read_and_round(read_weight: Callable[[], Tensor], rounding: Rounding) -> FourBitWeight:
    return rounding(read_weight())


def _read_weight(
    tensors: Tensors | DummyTensors,
    in_memory: WeakValueDictionary[str, Tensor],
    name: str,
    shape: tuple[int, ...],
) -> Tensor:
    """Reads a weight unless it is still in memory, as the embedding's is when a tied head asks."""
    weight = in_memory.get(name)
    if weight is None or weight.shape != shape:
        weight = tensors.read(name, shape)
        in_memory[name] = weight
    return weight
