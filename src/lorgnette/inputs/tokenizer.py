"""What `LLM.get_tokenizer()` returns: the part of a transformers tokenizer that scripts call."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from lorgnette.checkpoints.checkpoint import Checkpoint, read_json
from lorgnette.core.errors import InputError
from lorgnette.inputs.templates import Message, render

_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
# A byte-level vocabulary spells printable bytes as themselves, and the others, in order, from U+0100.
_HIDDEN = [*range(33), *range(127, 161), 173]
_BYTES = {chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte): byte for byte in range(256)}


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, chat_template: str | None) -> None:
        self._backend = checkpoint.tokenizer
        self.name_or_path = checkpoint.name
        self.chat_template = chat_template
        config = (
            read_json(checkpoint.tokenizer_folder / "special_tokens_map.json")
            | checkpoint.tokenizer_config
        )
        named = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in config.items()
        }
        self.special_tokens_map: dict[str, str] = {
            name: token
            for name, token in named.items()
            if name.endswith("_token") and isinstance(token, str)
        }
        tokens = [self.special_tokens_map.get(role) for role in _ROLES]
        self.bos_token, self.eos_token, self.pad_token, self.unk_token = tokens
        ids: list[int | None] = [
            None if token is None else self._backend.token_to_id(token) for token in tokens
        ]
        self.bos_token_id, self.eos_token_id, self.pad_token_id, self.unk_token_id = ids

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size())

    def get_vocab(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = (
            [int(token) for token in token_ids] if isinstance(token_ids, Iterable) else [token_ids]
        )
        return str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens))

    def token_bytes(self, token_id: int) -> bytes:
        """Exact also for a token that holds part of a character."""
        text, piece = self.decode(token_id), self._backend.id_to_token(token_id) or ""
        if "\ufffd" in text and (byte := re.fullmatch(r"<0x(..)>", piece)):
            return bytes.fromhex(byte[1])
        if "\ufffd" in text and _BYTES.keys() >= set(piece):
            return bytes(map(_BYTES.__getitem__, piece))
        return (
            " " + text if piece.startswith("\u2581") and not text.startswith(" ") else text
        ).encode()

    def batch_decode(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        token_id = self._backend.token_to_id(tokens)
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
        """The text, or a list of ids, for one conversation; a list of those for several."""
        for name in (
            "return_dict",
            "return_tensors",
            "padding",
            "truncation",
            "return_assistant_tokens_mask",
        ):
            if variables.pop(name, None):
                raise InputError(
                    f"apply_chat_template does not support {name}. It gives text or a list of ids."
                )
        template = self.template(chat_template)
        variables = (
            self.special_tokens_map | variables | {"add_generation_prompt": add_generation_prompt}
        )

        def apply(messages: Sequence[Message]) -> str | list[int]:
            text = render(template, messages, variables, open_end=continue_final_message)
            return self.encode(text, add_special_tokens=False) if tokenize else text

        several = bool(conversation) and isinstance(conversation[0], list | tuple)
        return [apply(messages) for messages in conversation] if several else apply(conversation)

    def template(self, override: str | None = None) -> str:
        template = override or self.chat_template
        if not template:
            raise InputError(
                f"{self.name_or_path} has no chat template. Pass chat_template=, or call generate."
            )
        return template
