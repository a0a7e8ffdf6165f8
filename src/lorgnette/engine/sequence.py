"""One stream of tokens, and how far the engine has got with it."""

from dataclasses import dataclass, field

from lorgnette.core.adapter import NO_ADAPTER, Adapter
from lorgnette.core.batch import Features
from lorgnette.core.hashing import digest, integers
from lorgnette.core.prompt import BLOCK_SIZE, Prompt, PromptImage


@dataclass(eq=False)
class Sequence:
    prompt: Prompt
    token_ids: list[int]  # the prompt's, then the answer's
    # The first position whose logits are still needed. That is the last position, unless the
    # prompt's own tokens are being scored.
    next_logits: int
    adapter: Adapter = NO_ADAPTER
    # How many tokens have their keys and values in the blocks of `block_table`.
    num_computed_tokens: int = 0
    block_table: list[int] = field(default_factory=list)
    # An image's features are held from its encoding until its tokens are computed.
    features: dict[PromptImage, Features] = field(default_factory=dict)
    # How many tokens the prefix cache supplied when the sequence was first admitted.
    num_cached_tokens: int | None = None
    num_preemptions: int = 0
    _block_hashes: list[bytes] = field(default_factory=list)

    @property
    def is_decoding(self) -> bool:
        """Whether its whole prompt has been computed."""
        return self.num_computed_tokens >= len(self.prompt.token_ids)

    def block_hash(self, index: int) -> bytes:
        """Returns a digest of everything that decides the keys and values in a full block."""
        while len(self._block_hashes) <= index:
            self._block_hashes.append(self._next_block_hash())
        return self._block_hashes[index]

    def images_to_encode(self, num_cached_tokens: int) -> list[PromptImage]:
        """Returns the images that it still needs if the prefix cache supplies that many tokens."""
        return [
            image
            for image in self.prompt.images
            if image.end > num_cached_tokens and image not in self.features
        ]

    def _next_block_hash(self) -> bytes:
        if self._block_hashes:
            parent_hash = self._block_hashes[-1]
        else:
            salt = self.prompt.cache_salt.encode(errors="surrogatepass")
            parent_hash = digest(salt, self.adapter.decoder_digest)
        start = len(self._block_hashes) * BLOCK_SIZE
        end = start + BLOCK_SIZE
        # An image counts in the block where it starts, and reaches later ones as their parent.
        image_hashes = [
            digest(integers([image.offset]), image.key, self.adapter.vision_digest)
            for image in self.prompt.images
            if start <= image.offset < end
        ]
        return digest(parent_hash, integers(self.token_ids[start:end]), *image_hashes)
