"""A prompt's text or token ids, as the runs of tokens that lie around its images."""

from typing import Any

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.tokens import special_tokens
from lorgnette.inputs.escaping import TextEncoder
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.inputs.sizes import CharacterBudget, length_of
from lorgnette.models.family import Family
from lorgnette.system.concurrency import WeightedSemaphore

# The tokens before, between and after the placeholders. There is one run more than placeholders.
Runs = list[list[int]]

_SHORT_TEXT = 1 << 15  # A prompt of up to this many characters never waits for longer ones.
_LONGEST_TEXTS_AT_ONCE = 2


class TextReader:
    """Many threads may share one, and then share its budget for tokenizing."""

    def __init__(
        self, family: Family, max_characters: int, tokenizing: WeightedSemaphore | None = None
    ) -> None:
        self.encoder = TextEncoder(family.checkpoint.tokenizer)
        self._family = family
        self._max_characters = max_characters
        # Tokenizing takes hundreds of bytes of memory for each character.
        self._tokenizing = tokenizing or WeightedSemaphore(_LONGEST_TEXTS_AT_ONCE * max_characters)
        # Users type `family.placeholder` for an image. In most families it is a special token, or
        # stands for one. Where it is only plain text, `_placeholder_id` is None.
        self._placeholder_token = family.placeholder_token or family.placeholder
        special = special_tokens(family.checkpoint.tokenizer)
        special_ids = {text: token for token, text in special.items()}
        self._placeholder_id = special_ids.get(self._placeholder_token or "")

    def for_family(self, family: Family) -> "TextReader":
        """Returns a reader for an adapter's settings, which shares this one's budget."""
        if family.checkpoint.tokenizer is self._family.checkpoint.tokenizer:
            return self
        return TextReader(family, self._max_characters, self._tokenizing)

    def checked_text(self, text: object) -> str:
        if isinstance(text, str):
            CharacterBudget(self._max_characters).spend(len(text))
        return checks.text("prompt", text)

    def tokenize(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Returns the text's own tokens, with any placeholders among them."""
        text = self.checked_text(text)
        with RequestScope() as scope, self._tokenizing.hold(len(text), scope):
            return self.encoder.encode(text, add_special_tokens=add_special_tokens)

    def runs_of_text(self, text: str, scope: RequestScope, *, add_special_tokens: bool) -> Runs:
        checks.flag("add_special_tokens", add_special_tokens)
        if len(text) <= _SHORT_TEXT:
            runs = self._tokenize_runs(text, add_special_tokens)
        else:
            with self._tokenizing.hold(len(text), scope):
                runs = self._tokenize_runs(text, add_special_tokens)
        self._check_model_knows(runs)
        return runs

    def runs_of_ids(self, given: Any) -> Runs:
        """Takes a list, an array or a tensor of ids."""
        self._check_token_count(length_of(given))
        if hasattr(given, "tolist"):
            given = given.tolist()
        ids = checks.items("prompt_token_ids", given)
        self._check_token_count(len(ids))  # An iterator does not tell its length beforehand.
        ids = [checks.integer("each of prompt_token_ids", token, 0) for token in ids]
        last_id = self._family.decoder.vocab_size - 1
        if max(ids, default=0) > last_id:
            raise InputError(
                f"prompt_token_ids holds {checks.show(max(ids))}, which is out of vocabulary. "
                f"Use ids from 0 to {last_id}."
            )
        return self._split_at_placeholders(ids)

    def _check_token_count(self, count: int) -> None:
        if count > self._max_characters:
            raise InputError(
                "This model's maximum context length is exceeded. "
                f"The prompt has {count} tokens, far more than fit in max_model_len. Shorten it."
            )

    def _tokenize_runs(self, text: str, add_special_tokens: bool) -> Runs:
        placeholder = self._family.placeholder
        if placeholder is not None and self._placeholder_id is None:
            return self._tokenize_pieces(text.split(placeholder), add_special_tokens)
        if placeholder and self._placeholder_token:
            text = text.replace(placeholder, self._placeholder_token)
        ids = self.encoder.encode(text, add_special_tokens=add_special_tokens)
        return self._split_at_placeholders(ids)

    def _tokenize_pieces(self, pieces: list[str], add_special_tokens: bool) -> Runs:
        """For a placeholder of plain text, which the tokenizer would merge with its neighbours."""
        first, *others = pieces
        runs = [self.encoder.encode(first, add_special_tokens=add_special_tokens)]
        runs += [self.encoder.encode(other, add_special_tokens=False) for other in others]
        return runs

    def _split_at_placeholders(self, ids: list[int]) -> Runs:
        runs: Runs = [[]]
        for token in ids:
            if token == self._placeholder_id:
                runs.append([])
            else:
                runs[-1].append(token)
        return runs

    def _check_model_knows(self, runs: Runs) -> None:
        largest_id = max(max(run, default=0) for run in runs)
        if largest_id >= self._family.decoder.vocab_size:
            tokenizer = self._family.checkpoint.tokenizer
            token = tokenizer.decode([largest_id], skip_special_tokens=False)
            raise InputError(
                f"The tokenizer knows {checks.show(token)}, but the model does not. "
                "Use the model's own tokenizer."
            )
