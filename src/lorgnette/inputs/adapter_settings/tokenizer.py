"""How an adapter's tokenizer differs from the model's.

Each release of transformers writes the same tokenizer in other words. So the two are compared by
their tokens and by what they do, and never by their files alone.
"""

import json
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple, NoReturn

from tokenizers import AddedToken, Tokenizer

from lorgnette.checkpoints.checkpoint import Json, read_json
from lorgnette.checkpoints.tokenizer_files import has_tokenizer, load_tokenizer, read_added_tokens
from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.hashing import digest, file_digest
from lorgnette.lora.peft import TOKENIZER_FILES
from lorgnette.models.family import Family

_ADVICE = "Pass tokenizer= its folder, or merge it."
_MOST_NAMED_TOKENS = 3
# Text that the usual rules for splitting and normalizing treat in different ways.
_PROBE = (
    "Hello, World!  It's 1234567.89 of the 3rd; I'LL pay $1,000 (in 2024-05-06).\n\n\tcamelCase"
    " snake_case\r\n   three spaces, a trailing one \n<b>e\u0301 \u00e9 \u00df \ufb01 \u00a0</b>"
    " \u4f60\u597d \u041c\u0438\u0440 \U0001f600 ... ---/\n"
)
# The scripts and signs up to the CJK ideographs, and the forms that normalizing replaces.
_PROBE_CHARACTERS = (range(1, 0x3400), range(0xFB00, 0xFFFE))


class TokenizerChange(NamedTuple):
    tokenizer: Tokenizer
    description: str


class Comparison(NamedTuple):
    change: TokenizerChange | None = None  # None if the tokenizer does what the model's does
    # The new special tokens that the model has no embedding for, and so no prompt may hold.
    tokens_beyond_model: tuple[str, ...] = ()


class _Parts(NamedTuple):
    """A tokenizer's JSON, in two parts."""

    rules: Json  # all but the vocabulary and the merges
    vocabulary_digest: bytes


class TokenizerComparer:
    """Knows the latest tokenizers by their files' content, since many adapters have the same.

    One thread at a time may use it.
    """

    def __init__(self, family: Family, capacity: int) -> None:
        self._checkpoint = family.checkpoint
        self._vocab_size = family.decoder.vocab_size
        self._capacity = capacity
        self._known: OrderedDict[bytes, Comparison] = OrderedDict()

    def is_copy(self, folder: Path) -> bool:
        """Whether each of a folder's tokenizer files, if it has any, is a copy of the model's."""
        base_folder = self._checkpoint.tokenizer_folder
        return all(_is_copy(folder / name, base_folder / name) for name in TOKENIZER_FILES)

    def compare(self, folder: Path) -> Comparison:
        key = _files_digest(folder)
        if key not in self._known:
            comparison = Comparison() if self.is_copy(folder) else self._compare(folder)
            if key != _files_digest(folder):
                raise InputError("Its tokenizer changed while it was being read. Try again.")
            self._known[key] = comparison
        self._known.move_to_end(key)
        if len(self._known) > self._capacity:
            self._known.popitem(last=False)
        return self._known[key]

    def _compare(self, folder: Path) -> Comparison:
        config = read_json(folder / "tokenizer_config.json")
        if not has_tokenizer(folder, config or self._checkpoint.tokenizer_config):
            listed = read_added_tokens(folder, config)
            beyond_model = self._special_tokens_beyond_model(listed)
            self._refuse_listed_tokens(listed)
            return Comparison(None, beyond_model)
        tokenizer = load_tokenizer(
            "the adapter", folder, config or self._checkpoint.tokenizer_config
        )
        beyond_model = self._special_tokens_beyond_model(tokenizer.get_added_tokens_decoder())
        return Comparison(self._change(tokenizer), beyond_model)

    def _change(self, tokenizer: Tokenizer) -> TokenizerChange | None:
        base = self._checkpoint.tokenizer
        parts = _split(tokenizer)
        base_parts = _split(base)
        differences = []
        added = self._added_tokens(tokenizer)
        base_added = self._added_tokens(base)
        if added != base_added:
            differences.append(_describe_tokens(added ^ base_added))
        if parts.vocabulary_digest != base_parts.vocabulary_digest:
            if self._ordinary_tokens_moved(tokenizer):
                raise InputError(
                    "Its tokenizer gives other ids than the model's, so it belongs to another "
                    f"model. Use the model that it was trained on. Or else: {_ADVICE}"
                )
            if _merges(tokenizer) != _merges(base):
                differences.append("merges")
        shared_tokens = sorted(text for _, text, _ in added & base_added)
        probe = _probe_text([parts.rules, base_parts.rules], shared_tokens)
        if _behaviour(tokenizer, parts.rules, probe) != _behaviour(base, base_parts.rules, probe):
            differences.append("rules for encoding or decoding")
        if not differences:
            return None
        return TokenizerChange(tokenizer, f"tokenizer's {'; '.join(differences)}")

    def _added_tokens(self, tokenizer: Tokenizer) -> set[tuple[int, str, bool]]:
        """Returns the id, text and specialness of those that the model has a row for."""
        return {
            (token_id, token.content, token.special)
            for token_id, token in tokenizer.get_added_tokens_decoder().items()
            if token_id < self._vocab_size
        }

    def _special_tokens_beyond_model(self, added: dict[int, AddedToken]) -> tuple[str, ...]:
        """Refuses ordinary ones. A processor class adds special ones whenever it is loaded."""
        base = self._checkpoint.tokenizer
        special = []
        for token_id, token in added.items():
            is_new = base.token_to_id(token.content) is None
            if token_id < self._vocab_size or not is_new:
                continue
            if not token.special:
                _refuse_token(token, "the model has no embedding for", _ADVICE)
            special.append(token.content)
        return tuple(special)

    def _refuse_listed_tokens(self, added: dict[int, AddedToken]) -> None:
        """For a folder that lists its added tokens, but has no vocabulary that can be read."""
        for token_id, token in added.items():
            base_id = self._checkpoint.tokenizer.token_to_id(token.content)
            if token_id < self._vocab_size and token_id != base_id:
                _refuse_token(token, "the model's lacks", "Save its tokenizer.json there too.")

    def _ordinary_tokens_moved(self, tokenizer: Tokenizer) -> bool:
        """Added tokens may differ, since people rename the reserved ones."""
        base = self._checkpoint.tokenizer
        added_ids = base.get_added_tokens_decoder().keys() | tokenizer.get_added_tokens_decoder()
        return _ordinary_tokens(tokenizer, added_ids) != _ordinary_tokens(base, added_ids)


def _refuse_token(token: AddedToken, reason: str, remedy: str) -> NoReturn:
    raise InputError(f"Its tokenizer has {checks.show(token.content)}, which {reason}. {remedy}")


def _is_copy(path: Path, original: Path) -> bool:
    if not path.is_file():
        return True
    if not original.is_file() or path.stat().st_size != original.stat().st_size:
        return False
    return file_digest(path) == file_digest(original)


def _files_digest(folder: Path) -> bytes:
    paths = [folder / name for name in TOKENIZER_FILES]
    return digest(*(file_digest(path).encode() if path.is_file() else b"" for path in paths))


def _split(tokenizer: Tokenizer) -> _Parts:
    """The library writes the vocabulary and merges last, and in order. They need no parsing."""
    head, key, vocabulary = tokenizer.to_str().partition('"vocab":')
    return _Parts(json.loads(head + key + "null}}"), digest(vocabulary.encode()))


def _merges(tokenizer: Tokenizer) -> object:
    """A model that has no merges ranks its tokens by the scores in its vocabulary."""
    model = json.loads(tokenizer.to_str())["model"]
    return model.get("merges", model["vocab"])


def _ordinary_tokens(tokenizer: Tokenizer, added_ids: set[int]) -> dict[str, int]:
    vocabulary = tokenizer.get_vocab(with_added_tokens=False)
    return {text: token_id for text, token_id in vocabulary.items() if token_id not in added_ids}


def _describe_tokens(tokens: set[tuple[int, str, bool]]) -> str:
    texts = list(dict.fromkeys(text for _, text, _ in sorted(tokens)))
    named = ", ".join(map(checks.show, texts[:_MOST_NAMED_TOKENS]))
    if len(texts) > _MOST_NAMED_TOKENS:
        named += f" and {len(texts) - _MOST_NAMED_TOKENS} more"
    return f"added tokens {named}"


def _probe_text(all_rules: list[Json], added_tokens: list[str]) -> str:
    """Returns a text that also holds whatever either tokenizer's rules look for or replace."""
    pieces = [_PROBE]
    for rules in all_rules:
        steps = [rules.get(name) for name in ("normalizer", "pre_tokenizer", "decoder")]
        pieces.append(json.dumps(steps, ensure_ascii=False))
    pieces += [f"a {token} b{token}c" for token in added_tokens]
    pieces += ["".join(map(chr, characters)) for characters in _PROBE_CHARACTERS]
    return " ".join(pieces)


def _behaviour(tokenizer: Tokenizer, rules: Json, probe: str) -> list[object]:
    # Unlike `encode` and `decode`, the methods for batches release the GIL.
    (encoding,) = tokenizer.encode_batch([probe], add_special_tokens=True)
    texts = tokenizer.decode_batch([encoding.ids], skip_special_tokens=False)
    # These two matter only to rare words, which the probe may lack.
    switches = [rules["model"].get(name) or None for name in ("dropout", "ignore_merges")]
    return [encoding.ids, encoding.word_ids, texts, switches]
