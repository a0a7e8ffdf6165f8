"""One stream of tokens, and how far the engine has got with it."""

from dataclasses import dataclass, field
from typing import Any

from lorgnette.core.adapter import NO_ADAPTER, Adapter
from lorgnette.core.hashing import digest, integers
from lorgnette.core.prompt import BLOCK_SIZE, Prompt, PromptImage


@dataclass(eq=False)
class Sequence:
    prompt: Prompt
    tokens: list[int]  # the prompt's, then the output's
    wanted: int  # the first position whose logits are still to be read; usually the last
    adapter: Adapter = NO_ADAPTER
    computed: int = 0  # tokens whose keys and values are in `blocks`
    blocks: list[int] = field(default_factory=list)
    features: dict[PromptImage, Any] = field(
        default_factory=dict
    )  # held until the image's rows are computed
    cached_tokens: int | None = None  # found in the prefix cache at its first admission
    _keys: list[bytes] = field(default_factory=list)

    @property
    def answering(self) -> bool:
        """Whether it is past its prompt."""
        return self.computed >= len(self.prompt.token_ids)

    def block_key(self, index: int) -> bytes:
        """Names everything that decides the content of a full block."""
        while (start := len(self._keys) * BLOCK_SIZE) <= index * BLOCK_SIZE:
            salt = self.prompt.cache_salt.encode(errors="surrogatepass")
            parent = self._keys[-1] if self._keys else digest(salt, self.adapter.decoder_digest)
            images = (
                digest(integers([image.offset]), image.key, self.adapter.vision_digest)
                for image in self.prompt.images
                if start <= image.offset < start + BLOCK_SIZE
            )
            self._keys.append(
                digest(parent, integers(self.tokens[start : start + BLOCK_SIZE]), *images)
            )
        return self._keys[index]

    def unencoded(self, cached: int) -> list[PromptImage]:
        """The images it still needs if its first `cached` tokens come from the prefix cache."""
        return [
            image
            for image in self.prompt.images
            if image.end > cached and image not in self.features
        ]
