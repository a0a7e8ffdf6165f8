"""Hands a checkpoint's tensors to the layers, notices any that no layer took, and lists where adapters can attach."""

import copy
from functools import partial
from typing import Self
from weakref import WeakValueDictionary

from torch import Tensor

from lorgnette.checkpoints.dummy import DummyTensors
from lorgnette.checkpoints.tensors import Tensors
from lorgnette.core.errors import CheckpointError
from lorgnette.lora.sites import Kind, Owner, Part, Site, Sites
from lorgnette.ops.interface import Ops


def _read(
    tensors: Tensors | DummyTensors,
    alive: "WeakValueDictionary[str, Tensor]",
    name: str,
    shape: tuple[int, ...],
) -> Tensor:
    """A tied head takes the table that the embedding holds already."""
    if (tensor := alive.get(name)) is None or tensor.shape != shape:
        tensor = alive[name] = tensors.read(name, shape)
    return tensor


class Loader:
    def __init__(self, tensors: Tensors | DummyTensors, ops: Ops, sites: Sites) -> None:
        self.ops = ops
        self.holds = True  # whether this process runs the modules
        self._tensors, self._sites = tensors, sites
        self._part: Part = "language model"
        self._alive: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
        # Older transformers saved the rotary frequencies, which follow from the config.
        self._left = {name for name in tensors.names if not name.endswith("rotary_emb.inv_freq")}

    def of(self, part: Part) -> Self:
        """The same loader, for the modules of another part."""
        view = copy.copy(self)
        view._part = part
        return view

    def elsewhere(self) -> Self:
        """For modules that another process runs. Adapters are still fitted to them here."""
        view = copy.copy(self)
        view.holds = False
        return view

    def site(
        self,
        owner: Owner,
        kind: Kind,
        name: str,
        shape: tuple[int, ...],
        *,
        bias: bool = False,
        tied_to: str | None = None,
    ) -> Site:
        """`tied_to` names the module to take the weight from when the checkpoint does not store it again."""
        stored = name if kind == "bare" else f"{name}.weight"
        spelled = self._tensors.stored_name(stored)
        spelled = spelled.removesuffix(".weight") if spelled.endswith(".weight") else ""
        if tied_to is not None and stored not in self._tensors.names:
            stored = f"{tied_to}.weight"
            wrapper, nested, _ = self._tensors.stored_name(stored).partition(".model.")
            spelled = f"{wrapper}.{name}" if nested else name
        self._left -= {stored, f"{name}.bias"} if bias else {stored}
        biases = self._tensors.read(f"{name}.bias", shape[:1]).float() if bias else None
        read = partial(_read, self._tensors, self._alive, stored, shape)
        held = owner if self.holds else None
        site = self._sites.by_name[name] = Site(
            name, self._part, kind, shape, held, read, biases, tied_to, spelled
        )
        return site

    def skip(self, *modules: str) -> None:
        """These are in the checkpoint, and maybe in adapters, but never run."""
        self._sites.unused += modules

    def finish(self) -> None:
        if left := sorted(
            {
                self._tensors.stored_name(name)
                for name in self._left
                if not self._sites.is_unused(name)
            }
        ):
            more = f" and {len(left) - 5} more" if len(left) > 5 else ""
            raise CheckpointError(
                f"The model has no place for tensor {', '.join(left[:5])}{more}. "
                "Check that the weights belong to this config.json."
            )
