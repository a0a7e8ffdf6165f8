"""Scores examples, and runs the frozen layers only the first time that it meets a document."""

from collections.abc import Sequence
from functools import cached_property

import torch

from lorgnette.core.hashing import digest
from lorgnette.engine.engine import Engine
from lorgnette.inputs.frontend import Frontend
from lorgnette.training.examples import Example, ExampleMaker
from lorgnette.training.frozen import FrozenPart
from lorgnette.training.model import Score
from lorgnette.training.work_folder import WorkFolder


class CachingScorer:
    """No document is encoded ahead of its step, since the clock may end a run before that."""

    def __init__(
        self,
        frozen: FrozenPart,
        frontend: Frontend,
        maker: ExampleMaker,
        work: WorkFolder,
        vision_digest: str,
    ) -> None:
        """`vision_digest` is that of the model's weights and the image settings."""
        self._frozen = frozen
        self._frontend = frontend
        self._maker = maker
        self._work = work
        self._vision_digest = vision_digest

    def score(self, example: Example) -> Score:
        return self._frozen.score(example, self._work.load_images(self._stored_key(example)))

    def warn_if_disk_is_short(self, examples: Sequence[Example]) -> None:
        """It judges by the first example."""
        first_key = self._stored_key(examples[0])
        missing = [key for key in set(map(self._key, examples)) if not self._work.has_images(key)]
        self._work.warn_if_full_after(len(missing), like=first_key)

    @cached_property
    def _engine(self) -> Engine:
        return Engine(self._frontend.family, self._frontend.args)

    def _key(self, example: Example) -> str:
        parts = (self._vision_digest, self._frozen.name, example.images_key)
        return digest(*map(str.encode, parts)).hex()

    @torch.no_grad()
    def _stored_key(self, example: Example) -> str:
        """Returns the example's key, once the work folder has something under it."""
        key = self._key(example)
        if not self._work.has_images(key):
            shipped = self._engine.adapters.load(self._frontend.default_adapters())
            stored = self._frozen.compute(self._engine, shipped, self._maker.cut(example))
            self._work.save_images(key, stored)
        return key
