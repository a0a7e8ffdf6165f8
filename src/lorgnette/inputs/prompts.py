"""From a caller's prompt or conversation to a `Prompt`, in two steps: check everything now, cut the tiles later."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, BinaryIO, TypeVar

from PIL.Image import Image

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.core.options import EngineArgs
from lorgnette.core.prompt import ImagePlan, Prompt, PromptImage, Tile
from lorgnette.core.tokens import special_tokens
from lorgnette.inputs.chat import ChatOptions, ChatWriter, read_template
from lorgnette.inputs.embeddings import ImageEmbeddings, as_embeddings, checked
from lorgnette.inputs.escaping import MARK, TextEncoder
from lorgnette.inputs.media.fetch import Fetcher, MediaRules
from lorgnette.inputs.media.images import (
    ImageSource,
    UnreadableFileError,
    decoding_bytes,
    open_image,
)
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.inputs.templates import Allowance
from lorgnette.inputs.tokenizer import Tokenizer
from lorgnette.models.family import Family
from lorgnette.system.concurrency import WeightedSemaphore

T = TypeVar("T")

MAX_IMAGES = 128

_CHARACTERS_PER_TOKEN = 16  # some four times that of prose
_ALWAYS_COUNTED = 1 << 20  # characters that are tokenized however small the context
_SHORT_TEXT = 1 << 15  # characters that never wait for longer texts
_SHAPES = ((1, 1), (4, 3), (3, 4), (3, 2), (2, 3), (2, 1), (1, 2))  # of pages and photos

# multi_modal_uuids only saves vLLM a hash. Our caches know an image by its pixels, never by a name.
_KEYS = (
    "prompt",
    "prompt_token_ids",
    "multi_modal_data",
    "mm_processor_kwargs",
    "cache_salt",
    "multi_modal_uuids",
)


@dataclass(frozen=True, eq=False)
class PlannedPrompt:
    """A checked prompt that holds no decoded pixels of its own, so that thousands can wait their turn."""

    token_ids: list[int]
    images: (
        "tuple[tuple[int, ImagePlan, ImageSource | ImageEmbeddings], ...]"  # offset, plan, source
    )
    text: str | None
    cache_salt: str
    scope: RequestScope


class PromptReader:
    """`options` are a call's `mm_processor_kwargs`; `scope` must stay open until `cut`. Threads may share one."""

    def __init__(self, family: Family, args: EngineArgs, *, remote: bool = False) -> None:
        """`remote` callers are strangers, who reach only what `args` allow."""
        self.tokenizer = Tokenizer(
            family.checkpoint, read_template(args.chat_template) or family.chat_template
        )
        self._family = family
        self._options = args.mm_processor_kwargs
        self._max_images = args.limit_mm_per_prompt.get("image", MAX_IMAGES)
        self._limits, self._remote = Limits.of(args.limits), remote
        self._rules = MediaRules(
            args.allowed_media_domains, args.allowed_local_media_path, self._limits, remote=remote
        )
        self._longest = max(
            _ALWAYS_COUNTED, _CHARACTERS_PER_TOKEN * (args.max_model_len or family.decoder.context)
        )
        self._decoding = WeightedSemaphore(self._limits.decoded_image_bytes)
        self._tokenizing = WeightedSemaphore(
            2 * self._longest
        )  # which takes hundreds of bytes for each character
        self._writer = ChatWriter(
            family,
            self.tokenizer,
            args.default_chat_template_kwargs,
            longest=self._longest,
            remote=remote,
        )
        self._encoder = TextEncoder(family.checkpoint.tokenizer, eager=remote)
        special = special_tokens(family.checkpoint.tokenizer)
        self._marker = family.placeholder_token or family.placeholder
        self._placeholder_id = next(
            (token for token, text in special.items() if text == self._marker), None
        )
        if self._options:  # better refused now than at the first image
            family.plan((512, 512), 1, self._options)

    def raw(
        self,
        prompt: Any,
        options: Mapping[str, Any],
        scope: RequestScope,
        *,
        add_special_tokens: bool = True,
    ) -> PlannedPrompt:
        """A prompt as `LLM.generate` takes it, in which markers are control tokens."""
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        prompt = {
            key: value
            for key, value in checks.mapping("A prompt", prompt, _KEYS).items()
            if value is not None
        }
        if isinstance(prompt.get("prompt"), str):
            Allowance(self._longest).spend(len(prompt["prompt"]))
        text = checks.text("prompt", prompt["prompt"]) if "prompt" in prompt else None
        sources = checks.mapping("multi_modal_data", prompt.get("multi_modal_data"), ["image"]).get(
            "image", []
        )
        sources = list(sources) if isinstance(sources, list | tuple) else [sources]
        if self._remote and not all(isinstance(source, str) for source in sources):
            raise InputError("Each image of multi_modal_data must be a URL.")
        if "prompt_token_ids" in prompt:
            runs = self._split_ids(self._checked_ids(prompt["prompt_token_ids"]))
        elif text is not None:
            runs = self._tokenize(text, scope, add_special_tokens)
        else:
            raise InputError(
                "A prompt must be a string, a list of ids, or a dict with prompt or prompt_token_ids."
            )
        options = {
            **options,
            **checks.mapping("mm_processor_kwargs", prompt.get("mm_processor_kwargs")),
        }
        salt = self._checked_salt(prompt.get("cache_salt", ""))
        return PlannedPrompt(*self._lay_out(runs, sources, options, scope), text, salt, scope)

    def chat(
        self,
        messages: Any,
        chat: ChatOptions,
        options: Mapping[str, Any],
        scope: RequestScope,
        *,
        cache_salt: str = "",
        add_special_tokens: bool = False,
    ) -> PlannedPrompt:
        """No special tokens are added by default, since a template writes its own BOS."""
        salt = self._checked_salt(cache_salt)
        text, sources = self._writer.write(messages, chat)
        runs = self._tokenize(text, scope, add_special_tokens)
        return PlannedPrompt(
            *self._lay_out(runs, sources, options, scope), text.replace(MARK, ""), salt, scope
        )

    def images(
        self, sources: list[Any], options: Mapping[str, Any], scope: RequestScope
    ) -> PlannedPrompt:
        """As they would be in one prompt, since some families tile an image differently when it is alone."""
        runs: list[list[int]] = [[] for _ in range(len(sources) + 1)]
        return PlannedPrompt(*self._lay_out(runs, sources, options, scope), None, "", scope)

    def count(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """A text's own tokens, with no placeholder expanded."""
        Allowance(self._longest).spend(len(text))
        with RequestScope() as scope, self._tokenizing.hold(len(text), scope):
            return self._encoder.encode(
                checks.text("prompt", text), add_special_tokens=add_special_tokens
            )

    def cut(self, planned: PlannedPrompt) -> Prompt:
        images = tuple(
            PromptImage(offset, plan, (), source.tensor.numpy())
            if isinstance(source, ImageEmbeddings)
            else PromptImage(
                offset, plan, self._decoded(source, planned.scope, partial(self._tiles, plan))
            )
            for offset, plan, source in planned.images
        )
        return Prompt(planned.token_ids, images, planned.text, planned.cache_salt)

    def decode_page(self, file: BinaryIO, use: Callable[[Image], T]) -> T:
        return self._decoded(file, RequestScope(), use)

    def _tiles(self, plan: ImagePlan, image: Image) -> tuple[Tile, ...]:
        return tuple(map(Tile.of, self._family.cut(image, plan)))

    def _decoded(
        self,
        source: ImageSource,
        scope: RequestScope,
        use: Callable[[Image], T],
    ) -> T:
        """The picture lives only during `use`, which is how long it counts against the budget."""
        most = self._limits.image_pixels
        try:
            scope.check()
            with self._decoding.hold(decoding_bytes(source, max_pixels=most), scope):
                return use(open_image(source, max_pixels=most))
        except UnreadableFileError:
            scope.check()
            if self._remote:
                raise InputError(
                    "The server cannot read this file. Send the image as a data: URL."
                ) from None
            raise

    def _plan(self, size: tuple[int, int], count: int, options: Mapping[str, Any]) -> ImagePlan:
        plan = self._family.plan(size, count, {**self._options, **options})
        if self._remote and options:
            most = max(self._most_tokens, len(self._family.plan(size, count, self._options).tokens))
            if len(plan.tokens) > most:
                raise InputError(
                    f"With these mm_processor_kwargs the image takes {len(plan.tokens)} tokens, but the server's own "
                    f"allow {most}. Ask for less, or raise mm_processor_kwargs on the server."
                )
        return plan

    @cached_property
    def _most_tokens(self) -> int:
        """What a large image costs under the server's own options."""
        return max(
            len(self._family.plan((w * 4096, h * 4096), 1, self._options).tokens)
            for w, h in _SHAPES
        )

    def _checked_salt(self, salt: Any) -> str:
        if isinstance(salt, str) and len(salt) > (most := self._limits.cache_salt_length):
            raise InputError(
                f"cache_salt has {len(salt)} characters; limits.cache_salt_length is {most}. Shorten it."
            )
        return checks.text("cache_salt", salt)

    def _checked_ids(self, ids: Any) -> list[int]:
        ids = checks.items("prompt_token_ids", ids.tolist() if hasattr(ids, "tolist") else ids)
        if len(ids) > self._longest:
            raise InputError(
                f"The prompt has {len(ids)} tokens, far more than fit in max_model_len. Shorten it."
            )
        last = self._family.decoder.vocab_size - 1
        return [checks.integer("each of prompt_token_ids", token, 0, last) for token in ids]

    def _tokenize(
        self, text: str, scope: RequestScope, add_special_tokens: bool
    ) -> list[list[int]]:
        with self._tokenizing.hold(len(text), scope) if len(text) > _SHORT_TEXT else nullcontext():
            return self._split_text(
                text, add_special_tokens=checks.flag("add_special_tokens", add_special_tokens)
            )

    def _split_text(self, text: str, *, add_special_tokens: bool) -> list[list[int]]:
        """The runs of tokens before, between and after the placeholders."""
        if self._placeholder_id is not None or self._family.placeholder is None:
            if self._family.placeholder and self._marker:
                text = text.replace(self._family.placeholder, self._marker)
            runs = self._split_ids(
                self._encoder.encode(text, add_special_tokens=add_special_tokens)
            )
        else:  # the placeholder is plain text, which the tokenizer would merge with its neighbours
            runs = [
                self._encoder.encode(piece, add_special_tokens=add_special_tokens and index == 0)
                for index, piece in enumerate(text.split(self._family.placeholder))
            ]
        if (top := max(max(run, default=0) for run in runs)) >= self._family.decoder.vocab_size:
            token = checks.show(self.tokenizer.decode(top))
            raise InputError(
                f"The tokenizer knows {token}, but the model does not. Use the model's own tokenizer."
            )
        return runs

    def _split_ids(self, ids: list[int]) -> list[list[int]]:
        runs: list[list[int]] = [[]]
        for token in ids:
            if token == self._placeholder_id:
                runs.append([])
            else:
                runs[-1].append(token)
        return runs

    def _lay_out(
        self,
        runs: list[list[int]],
        sources: list[Any],
        options: Mapping[str, Any],
        scope: RequestScope,
    ) -> "tuple[list[int], tuple[tuple[int, ImagePlan, ImageSource | ImageEmbeddings], ...]]":
        sources = [each for source in sources for each in as_embeddings(source, self._family)]
        self._check_counts(len(runs) - 1, len(sources))
        if self._remote:
            _check_brief(options)
        fetcher = Fetcher(self._rules, scope)
        ids, images = runs[0], []
        for index, (given, run) in enumerate(zip(sources, runs[1:], strict=True)):
            try:
                source: ImageSource | ImageEmbeddings
                if isinstance(given, ImageEmbeddings):
                    plan, source = checked(given, self._family)
                else:
                    source = fetcher.locate(given)
                    # Decoded whole, though only the size is kept: nothing less finds a truncated file.
                    plan = self._plan(
                        self._decoded(source, scope, lambda image: image.size),
                        len(sources),
                        options,
                    )
            except InputError as error:
                raise InputError(f"Image {index + 1}: {error}") from None
            images.append((len(ids), plan, source))
            ids += [*plan.tokens, *run]
        if not ids:
            raise InputError("The prompt is empty. Give at least one token.")
        return ids, tuple(images)

    def _check_counts(self, placeholders: int, images: int) -> None:
        if images and self._family.placeholder is None:
            raise InputError(f"{self._family.checkpoint.name} reads text only. Remove the image.")
        if images > self._max_images:
            raise InputError(
                f"The prompt has {images} images, but limit_mm_per_prompt allows {self._max_images}."
            )
        if placeholders != images:
            raise InputError(
                f"The prompt has {placeholders} of {self._family.placeholder} for {images} image(s). "
                "Write it once for each image, unexpanded."
            )


def _check_brief(options: Mapping[str, Any], depth: int = 1) -> None:
    """Families repeat a bad name or value in their refusals."""
    for key, value in options.items():
        plain = (
            value is None
            or isinstance(value, int | float)
            or (isinstance(value, str) and len(value) <= 64)
        )
        if (
            len(options) > 64
            or len(repr(str(key)[:65])) > 64
            or not (plain or (depth and isinstance(value, Mapping)))
        ):
            raise InputError(
                f"mm_processor_kwargs cannot take {checks.show(key)} with this value. Leave it out."
            )
        if not plain:
            _check_brief(value, depth - 1)
