"""What the rest of lorgnette knows of a model family."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

from PIL.Image import Image
from torch import Tensor

from lorgnette.checkpoints.checkpoint import Checkpoint
from lorgnette.checkpoints.names import Respelling
from lorgnette.core.batch import Features, Routing
from lorgnette.core.errors import InputError
from lorgnette.core.prompt import ImagePlan, Pixels, Tile
from lorgnette.layers.decoder import Decoder
from lorgnette.layers.decoder_config import DecoderConfig
from lorgnette.layers.loader import Loader
from lorgnette.lora.sites import Site, Sites
from lorgnette.models.shared import DECODER


class Vision(Protocol):
    """A tower and its connector."""

    def encode(
        self, tiles: Sequence[Tile], routing: Routing
    ) -> Generator[None, None, Sequence[Tensor]]:
        """Each tile's rows. Yields after each layer, so that the engine can pause or cancel there."""

    def assemble(self, plan: ImagePlan, tiles: Sequence[Tensor], routing: Routing) -> Features: ...


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    vision: Vision | None
    sites: Sites  # where adapters attach


@dataclass(frozen=True)
class PageStyle:
    """How a model is asked to read a page, and the language it answers in."""

    prompt: str
    markup: Literal["doctags", "markdown"]
    # The pixels at which to render a PDF's page, for a model that does not resize to its own size.
    long_side: int | None = None
    # A page counts as unsure when the mean logprob of its tokens is below this. The default was
    # measured on granite-docling only, whose mean is above -0.15 on pages that it can read.
    unsure_logprob: float = -0.35


class Family:
    """A checkpoint as far as it is known without its weights. The defaults are those of a text-only model."""

    decoder: DecoderConfig
    decoder_name = DECODER  # the module that holds its layers
    placeholder: str | None = None  # stands for one image in a raw prompt
    placeholder_token: str | None = (
        None  # a special token that does too, where the placeholder is plain text
    )
    stop_tokens: Sequence[str] = ()  # end a turn, whatever the configs say
    content_format = "auto"  # what the chat template is given: strings, lists of parts ("openai"), or what it takes
    task_tags: frozenset[str] = frozenset()  # special tokens that users may type in a chat message
    markup_ids: frozenset[int] = frozenset()  # special tokens that are part of the answer's text
    page: PageStyle | None = None
    spellings: Sequence[Respelling] = ()  # from other names of its modules to ours
    trained_as_stored = False  # whether PEFT sees the names in its files, rather than ours
    ships_adapter = False  # whether an adapter beside its weights belongs to requests with images
    deepstack_layers: tuple[
        int, ...
    ] = ()  # where features are added, if they do not replace the embeddings

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @property
    def chat_template(self) -> str | None:
        return self.checkpoint.chat_template

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """generation_config.json comes first: SmolVLM's text config names another model's end token."""
        config = self.checkpoint.config
        generation = self.checkpoint.read("generation_config.json")
        sources = (
            self.checkpoint.overrides,
            generation,
            config,
            config.get("text_config") or config.get("llm_config", {}),
        )
        ids: Any = next(
            (
                source["eos_token_id"]
                for source in sources
                if source.get("eos_token_id") is not None
            ),
            [],
        )
        named = map(self.checkpoint.tokenizer.token_to_id, self.stop_tokens)
        return frozenset(
            [
                *(ids if isinstance(ids, list) else [ids]),
                *(each for each in named if each is not None),
            ]
        )

    @property
    def feature_width(self) -> int:
        return self.decoder.width * max(1, len(self.deepstack_layers))

    def target_name(self, site: Site) -> str:
        """What PEFT calls a module when it trains on this checkpoint."""
        return site.stored_name if self.trained_as_stored else site.name

    def plan(
        self, size: tuple[int, int], image_count: int, options: Mapping[str, Any]
    ) -> ImagePlan:
        """Lays out an image of (width, height). `options` are `mm_processor_kwargs`; unknown ones are refused."""
        raise InputError(
            f"{self.checkpoint.name} reads text only. Remove the image, or load a vision model."
        )

    def plan_rows(self, count: int) -> ImagePlan:
        """Lays out an image of which only the number of encoded rows is known."""
        raise InputError(
            "This model's prompt depends on an image's shape. Pass what encode_images returns, whole."
        )

    def cut(self, image: Image, plan: ImagePlan) -> list[Pixels]:
        """The tiles of an RGB image, in the order that `Vision.assemble` expects."""
        raise NotImplementedError

    def load_vision(self, loader: Loader) -> Vision | None:
        return None
