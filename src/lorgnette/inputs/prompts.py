"""From a caller's prompt or conversation to a `Prompt`, in two steps: check everything now, cut the tiles later."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.options import EngineArgs
from lorgnette.core.prompt import ImagePlan, Prompt, PromptImage, Tile
from lorgnette.engine.detokenizer import special_tokens
from lorgnette.inputs.chat import ChatOptions, ChatWriter, read_template
from lorgnette.inputs.embeddings import ImageEmbeddings, as_embeddings, checked
from lorgnette.inputs.images import ImageSource, open_image
from lorgnette.inputs.literal import MARK, Encoder
from lorgnette.inputs.media import Fetcher, MediaRules
from lorgnette.inputs.tokenizer import Tokenizer
from lorgnette.models.family import Family

MAX_IMAGES = 128
MAX_SALT_LENGTH = 1024

# multi_modal_uuids only saves vLLM a hash. Our caches know an image by its pixels, never by a name.
_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs", "cache_salt", "multi_modal_uuids")


@dataclass(frozen=True, eq=False)
class PlannedPrompt:
    """A checked prompt that holds no decoded pixels of its own, so that thousands can wait their turn."""

    token_ids: list[int]
    images: "tuple[tuple[int, ImagePlan, ImageSource | ImageEmbeddings], ...]"  # offset, plan, source
    text: str | None
    cache_salt: str


class PromptReader:
    """`options` are a call's `mm_processor_kwargs`; `spool` is a folder for downloads that must last until `cut`."""

    def __init__(self, family: Family, args: EngineArgs) -> None:
        self.tokenizer = Tokenizer(family.checkpoint, read_template(args.chat_template) or family.chat_template)
        self._family = family
        self._options = args.mm_processor_kwargs
        self._max_images = args.limit_mm_per_prompt.get("image", MAX_IMAGES)
        self._rules = MediaRules(args.allowed_media_domains, args.allowed_local_media_path)
        self._writer = ChatWriter(family, self.tokenizer, args.default_chat_template_kwargs)
        self._encoder = Encoder(family.checkpoint.tokenizer)
        special = special_tokens(family.checkpoint.tokenizer)
        self._marker = family.placeholder_token or family.placeholder
        self._placeholder_id = next((token for token, text in special.items() if text == self._marker), None)
        if self._options:  # better refused now than at the first image
            family.plan((512, 512), 1, self._options)

    def raw(self, prompt: Any, options: Mapping[str, Any], spool: Path) -> PlannedPrompt:
        """A prompt as `LLM.generate` takes it, in which markers are control tokens."""
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        prompt = {key: value for key, value in checks.mapping("A prompt", prompt, _KEYS).items() if value is not None}
        text = checks.text("prompt", prompt["prompt"]) if "prompt" in prompt else None
        sources = checks.mapping("multi_modal_data", prompt.get("multi_modal_data"), ["image"]).get("image", [])
        sources = list(sources) if isinstance(sources, list | tuple) else [sources]
        if "prompt_token_ids" in prompt:
            runs = self._split_ids(self._checked_ids(prompt["prompt_token_ids"]))
        elif text is not None:
            runs = self._split_text(text, add_special_tokens=True)
        else:
            raise InputError("A prompt must be a string, a list of ids, or a dict with prompt or prompt_token_ids.")
        options = {**options, **checks.mapping("mm_processor_kwargs", prompt.get("mm_processor_kwargs"))}
        salt = checks.text("cache_salt", prompt.get("cache_salt", ""), MAX_SALT_LENGTH)
        return PlannedPrompt(*self._lay_out(runs, sources, options, spool), text, salt)

    def chat(self, messages: Any, chat: ChatOptions, options: Mapping[str, Any], spool: Path) -> PlannedPrompt:
        text, sources = self._writer.write(messages, chat)
        runs = self._split_text(text, add_special_tokens=False)  # a template writes its own BOS
        return PlannedPrompt(*self._lay_out(runs, sources, options, spool), text.replace(MARK, ""), "")

    def images(self, sources: list[Any], options: Mapping[str, Any], spool: Path) -> PlannedPrompt:
        """As they would be in one prompt, since some families tile an image differently when it is alone."""
        return PlannedPrompt(*self._lay_out([[] for _ in range(len(sources) + 1)], sources, options, spool), None, "")

    def cut(self, planned: PlannedPrompt) -> Prompt:
        images = tuple(
            PromptImage(offset, plan, (), source.tensor.numpy())
            if isinstance(source, ImageEmbeddings)
            else PromptImage(offset, plan, tuple(map(Tile.of, self._family.cut(open_image(source), plan))))
            for offset, plan, source in planned.images
        )
        return Prompt(planned.token_ids, images, planned.text, planned.cache_salt)

    def _checked_ids(self, ids: Any) -> list[int]:
        ids = checks.items("prompt_token_ids", ids.tolist() if hasattr(ids, "tolist") else ids)
        last = self._family.decoder.vocab_size - 1
        return [checks.integer("each of prompt_token_ids", token, 0, last) for token in ids]

    def _split_text(self, text: str, *, add_special_tokens: bool) -> list[list[int]]:
        """The runs of tokens before, between and after the placeholders."""
        if self._placeholder_id is not None or self._family.placeholder is None:
            if self._family.placeholder and self._marker:
                text = text.replace(self._family.placeholder, self._marker)
            runs = self._split_ids(self._encoder.encode(text, add_special_tokens=add_special_tokens))
        else:  # the placeholder is plain text, which the tokenizer would merge with its neighbours
            runs = [
                self._encoder.encode(piece, add_special_tokens=add_special_tokens and index == 0)
                for index, piece in enumerate(text.split(self._family.placeholder))
            ]
        if (top := max(max(run, default=0) for run in runs)) >= self._family.decoder.vocab_size:
            token = checks.show(self.tokenizer.decode(top))
            raise InputError(f"The tokenizer knows {token}, but the model does not. Use the model's own tokenizer.")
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
        self, runs: list[list[int]], sources: list[Any], options: Mapping[str, Any], spool: Path
    ) -> "tuple[list[int], tuple[tuple[int, ImagePlan, ImageSource | ImageEmbeddings], ...]]":
        sources = [each for source in sources for each in as_embeddings(source, self._family)]
        self._check_counts(len(runs) - 1, len(sources))
        fetcher = Fetcher(self._rules, spool)
        ids, images = runs[0], []
        for index, (given, run) in enumerate(zip(sources, runs[1:], strict=True)):
            try:
                source: ImageSource | ImageEmbeddings
                if isinstance(given, ImageEmbeddings):
                    plan, source = checked(given, self._family)
                else:
                    source = fetcher.locate(given)
                    # Decoded whole, though only the size is kept: nothing less finds a truncated file.
                    plan = self._family.plan(open_image(source).size, len(sources), {**self._options, **options})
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
            raise InputError(f"The prompt has {images} images, but limit_mm_per_prompt allows {self._max_images}.")
        if placeholders != images:
            raise InputError(
                f"The prompt has {placeholders} of {self._family.placeholder} for {images} image(s). "
                "Write it once for each image, unexpanded."
            )
