"""Fits saved adapters to a model's sites, each on top of those before it. Every tensor is used, reported or refused."""

import difflib
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lorgnette.checkpoints.names import respell
from lorgnette.checkpoints.tensors import same_shape
from lorgnette.core.adapter import Adapter
from lorgnette.core.errors import CheckpointError, InputError
from lorgnette.core.hashing import digest, integers
from lorgnette.lora.peft import PeftFolder, Role, SavedModule
from lorgnette.lora.sites import PARTS, Change, Part, Site, Sites, variants


@dataclass
class Findings:
    modules: dict[Part, dict[str, SavedModule]] = field(
        default_factory=lambda: {part: {} for part in PARTS}
    )
    unused: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        counts = ", ".join(
            f"{len(modules)} in the {part}" for part, modules in self.modules.items()
        )
        unused = (
            f"; {len(self.unused)} more never run, such as {self.unused[0]}" if self.unused else ""
        )
        return f"modules changed: {counts}{unused}"


class Binding:
    """Its generators yield after each module, so that loading can be spread between decoding steps."""

    def __init__(self, sites: Sites, max_rank: int) -> None:
        self.findings = Findings()
        self._sites, self._max_rank = sites, max_rank
        self._changes: dict[Site, Change] = defaultdict(Change)

    def add(self, folder: PeftFolder) -> Iterator[None]:
        if new := [
            text
            for text, number in folder.added_tokens.items()
            if self._sites.token_id(text) != number
        ]:
            self.findings.problems.append(
                f"Its tokenizer has {new[0]!r}, which the model's lacks. Pass tokenizer= its folder, or merge it."
            )
        saved = [
            (module, respell(module.path, self._sites.spellings)) for module in folder.modules()
        ]
        seen: dict[tuple[str, Role], str] = {}
        for module, names in saved:
            for name, (role, key) in (
                (name, item) for name in names for item in module.keys.items()
            ):
                if (other := seen.setdefault((name, role), key)) != key:
                    self.findings.problems.append(
                        f"Tensors {other} and {key} name the same weight. Remove one."
                    )
        # Whole weights first, then rows: low-rank terms lie on top of what their adapter replaces, under any name.
        for module, names in sorted(
            saved, key=lambda each: [role not in each[0].keys for role in ("weight", "rows")]
        ):
            try:
                if all(map(self._sites.is_unused, names)):
                    self.findings.unused.append(module.path)
                    continue
                sites = [self._site(name, module) for name in names]
                folder.read(module)
                for index, site in enumerate(sites):
                    self._apply(site, _share(module, index, len(sites)))
                    for twin, shared in self._through_tie(site, module):
                        if not any((twin.name, role) in seen for role in shared.keys):
                            self._apply(twin, shared)
            except (InputError, CheckpointError) as error:
                self.findings.problems.append(str(error))
            yield

    def finish(self) -> Generator[None, None, Adapter]:
        contents: dict[bool, list[bytes]] = {False: [], True: []}
        for site in sorted(self._changes, key=lambda site: site.name):
            change = self._changes[site]
            tensors = [
                change.weight,
                change.scale,
                change.bias,
                *(factor for term in change.terms for factor in term),
            ]
            contents[site.part == "language model"].append(
                digest(site.name.encode(), *map(_content, tensors))
            )
            yield
        built: dict[object, object] = {}
        for owner, variant in variants(self._changes):
            built[owner] = variant
            yield
        vision, decoder = (digest(*each) if each else b"" for each in contents.values())
        shared = {
            site.name: change
            for site, change in self._changes.items()
            if site.name in self._sites.shared
        }
        return Adapter(built, vision, decoder, shared)

    def _site(self, name: str, module: SavedModule) -> Site:
        if site := self._sites.by_name.get(
            name.removesuffix(".weight")
        ):  # a bare tensor in another layout
            return site
        # The search is slow, and an adapter for another model would need it hundreds of times.
        nearest = len(self.findings.problems) < 5 and difflib.get_close_matches(
            name, self._sites.by_name, 1, 0
        )
        hint = f"; the nearest module is {nearest[0]}" if nearest else ""
        key = next(iter(module.keys.values()))
        raise InputError(
            f"The model has no place for tensor {key}{hint}. Use the model that it was trained on."
        )

    def _through_tie(self, site: Site, module: SavedModule) -> Iterator[tuple[Site, SavedModule]]:
        """PEFT changes both ends of a tie for new rows and for a weight loaded in place, and for nothing else."""
        keys: dict[Role, str] = {
            role: key
            for role, key in module.keys.items()
            if role == "rows" or (role == "weight" and module.in_place)
        }
        for other in self._sites.by_name.values() if keys else ():
            if site.tied_to == other.name or other.tied_to == site.name:
                yield (
                    other,
                    replace(
                        module, keys=keys, tensors={role: module.tensors[role] for role in keys}
                    ),
                )

    def _apply(self, site: Site, module: SavedModule) -> None:
        _check_shapes(site, module, self._max_rank)
        tensors = dict(module.tensors)
        # PEFT saves a copy of a targeted table, and of every bias, whether or not training moved it.
        if "weight" in tensors and torch.equal(
            tensors["weight"].float().view(site.shape), site.read().float()
        ):
            del tensors["weight"]
        if (
            "bias" in tensors
            and site.bias is not None
            and torch.equal(tensors["bias"].float(), site.bias)
        ):
            del tensors["bias"]
        if not tensors:
            return
        change = self._changes[site]
        if "weight" in tensors:
            change.weight, change.terms, change.scale = tensors["weight"].view(site.shape), [], None
        if "bias" in tensors:
            change.bias = tensors["bias"].float()
        if change.scale is not None and ("down" in tensors or "rows" in tensors):
            raise InputError(
                f"Tensor {module.keys.get('down') or module.keys['rows']} cannot be stacked on an earlier adapter's "
                "DoRA in that module. Merge the earlier one into the model."
            )
        if "rows" in tensors:
            rows = site.weight(change).float()
            ids = torch.tensor(module.row_ids)
            change.weight = rows.index_copy(0, ids, tensors["rows"].float())
            change.terms = [  # earlier terms no longer reach those rows
                (down.index_fill(1, ids, 0), up)
                if site.kind == "table"
                else (down, up.index_fill(0, ids, 0))
                for down, up in change.terms
            ]
        if "down" in tensors:
            change.terms.append(
                (
                    tensors["down"].float().flatten(1),
                    tensors["up"].float().flatten(1) * module.scaling,
                )
            )
        if "up_bias" in tensors:
            before = site.bias if change.bias is None else change.bias
            change.bias = tensors["up_bias"].float() * module.scaling + (
                0 if before is None else before
            )
        if "magnitude" in tensors:
            weight = site.weight(change).float().flatten(1)
            whole = (weight.T if site.kind == "table" else weight) + sum(
                up @ down for down, up in change.terms
            )
            change.scale = tensors["magnitude"].float().flatten() / whole.norm(dim=1).clamp(
                min=1e-30
            )
        self.findings.modules[site.part][site.name] = module


def _share(module: SavedModule, index: int, parts: int) -> SavedModule:
    """One of the equal parts of a fused module. All keep the same `down`."""
    if parts == 1:
        return module
    tensors = module.tensors.items()
    return replace(
        module, tensors={r: t if r == "down" else t.tensor_split(parts)[index] for r, t in tensors}
    )


def _check_shapes(site: Site, module: SavedModule, max_rank: int) -> None:
    expected: dict[Role, Sequence[int]] = {"weight": site.shape}
    if site.bias is not None:
        expected["bias"] = site.bias.shape
    if site.kind in ("linear", "table"):
        outputs, *inputs = reversed(site.shape) if site.kind == "table" else site.shape
        if module.row_ids and max(module.row_ids) < site.shape[0]:
            expected["rows"] = (len(module.row_ids), *site.shape[1:])
        if "down" in module.keys and "up" in module.keys:
            rank = len(module.tensors["down"])
            if rank > max_rank:
                raise InputError(
                    f"Tensor {module.keys['down']} has rank {rank}. Raise max_lora_rank from {max_rank}."
                )
            ones = [1] * (len(inputs) - 1)
            expected |= {
                "down": (rank, *inputs),
                "up": (outputs, rank, *ones),
                "up_bias": (outputs,),
            }
            expected["magnitude"] = (1, outputs, *ones) if ones else (outputs,)
    for role, tensor in module.tensors.items():
        key = module.keys[role]
        if role not in expected:
            raise InputError(
                f"Tensor {key} does not fit {site.name}, or lacks its other factor. Save the whole adapter again."
            )
        if not same_shape(tensor.shape, expected[role]):
            grown = role == "weight" and tensor.ndim == 2 and tensor.shape[1:] == site.shape[1:]
            raise InputError(
                f"Tensor {key} has shape {list(tensor.shape)}, but {site.name} needs {list(expected[role])}. "
                + ("A resized vocabulary must be merged into the model. " if grown else "")
                + "Use the model that it was trained on."
            )


def _content(tensor: Tensor | None) -> bytes:
    return (
        b""
        if tensor is None
        else digest(integers(tensor.shape), tensor.float().contiguous().numpy().data)
    )
