"""What `LLM.get_tokenizer()` returns: the part of a transformers tokenizer that scripts call."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lorgnette.checkpoints.checkpoint import Checkpoint, Json, read_json
from lorgnette.core.errors import InputError
from lorgnette.inputs.templates import Message, render

_REPLACEMENT_CHARACTER = "\ufffd"  # A token that holds part of a character decodes to this.
_SENTENCEPIECE_SPACE = "\u2581"
_SENTENCEPIECE_BYTE = re.compile(r"<0x(..)>")
_UNSUPPORTED_TEMPLATE_OPTIONS = (
    "return_dict",
    "return_tensors",
    "padding",
    "truncation",
    "return_assistant_tokens_mask",
)


def _byte_level_alphabet() -> dict[str, int]:
    """A byte-level vocabulary spells printable bytes as themselves, and the others from U+0100."""
    unprintable = [*range(33), *range(127, 161), 173]
    alphabet = {chr(byte): byte for byte in range(256) if byte not in unprintable}
    for index, byte in enumerate(unprintable):
        alphabet[chr(0x100 + index)] = byte
    return alphabet


_BYTES_BY_CHARACTER = _byte_level_alphabet()


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, chat_template: str | None) -> None:
        self._backend = checkpoint.tokenizer
        self.name_or_path = checkpoint.name
        self.chat_template = chat_template
        saved = read_special_tokens_map(checkpoint.tokenizer_folder, checkpoint.tokenizer_config)
        self.special_tokens_map = saved | checkpoint.changes.special_tokens
        self.bos_token = self.special_tokens_map.get("bos_token")
        self.eos_token = self.special_tokens_map.get("eos_token")
        self.pad_token = self.special_tokens_map.get("pad_token")
        self.unk_token = self.special_tokens_map.get("unk_token")
        self.bos_token_id = self._id_of(self.bos_token)
        self.eos_token_id = self._id_of(self.eos_token)
        self.pad_token_id = self._id_of(self.pad_token)
        self.unk_token_id = self._id_of(self.unk_token)

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size())

    def get_vocab(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        if isinstance(token_ids, Iterable):
            ids = [int(token) for token in token_ids]
        else:
            ids = [token_ids]
        return str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens))

    def token_bytes(self, token_id: int) -> bytes:
        """Returns a token's exact bytes, even if they are only part of a character."""
        text = self.decode(token_id)
        piece = self._backend.id_to_token(token_id) or ""
        if _REPLACEMENT_CHARACTER in text:
            byte_token = _SENTENCEPIECE_BYTE.fullmatch(piece)
            if byte_token:
                return bytes.fromhex(byte_token[1])
            if all(character in _BYTES_BY_CHARACTER for character in piece):
                return bytes(_BYTES_BY_CHARACTER[character] for character in piece)
        # SentencePiece's decoder drops the space at the start of a text.
        if piece.startswith(_SENTENCEPIECE_SPACE) and not text.startswith(" "):
            text = " " + text
        return text.encode()

    def batch_decode(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        token_id = self._id_of(tokens)
        return self.unk_token_id if token_id is None else token_id

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        if isinstance(ids, Iterable):
            return [self._backend.id_to_token(int(token)) for token in ids]
        return self._backend.id_to_token(ids)

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> Any:
        """Returns the text or the ids of one conversation, or a list of those for several."""
        for name in _UNSUPPORTED_TEMPLATE_OPTIONS:
            if variables.pop(name, None):
                raise InputError(
                    f"apply_chat_template does not support {name}. It gives text or a list of ids."
                )
        template = self.template(chat_template)
        variables = self.special_tokens_map | variables
        variables["add_generation_prompt"] = add_generation_prompt

        def apply(messages: Sequence[Message]) -> str | list[int]:
            text = render(
                template, messages, variables, continue_final_message=continue_final_message
            )
            if tokenize:
                return self.encode(text, add_special_tokens=False)
            return text

        if conversation and isinstance(conversation[0], list | tuple):
            return [apply(messages) for messages in conversation]
        return apply(conversation)

    def template(self, override: str | None = None) -> str:
        template = override or self.chat_template
        if not template:
            raise InputError(
                f"{self.name_or_path} has no chat template. Pass chat_template=, or call generate."
            )
        return template

    def _id_of(self, token: str | None) -> int | None:
        if token is None:
            return None
        token_id: int | None = self._backend.token_to_id(token)
        return token_id


def read_special_tokens_map(folder: Path, tokenizer_config: Json) -> dict[str, str]:
    """Returns the text of each token that has a name, such as "eos_token"."""
    config = read_json(folder / "special_tokens_map.json")
    tokens = {}
    for name, token in (config | tokenizer_config).items():
        # A token is stored as its text, or as a dict of its text and its settings.
        text = token.get("content") if isinstance(token, dict) else token
        if name.endswith("_token") and isinstance(text, str):
            tokens[name] = text
    return tokens
