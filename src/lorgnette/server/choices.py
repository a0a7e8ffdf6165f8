"""Writes the `choices` of a response: what chat and completions share, and a completion's own.

A writer takes a whole answer or a delta of one. `is_first` is true for a whole answer, and for the
first delta of each choice in a stream.
"""

from collections import Counter
from collections.abc import Sequence

from lorgnette.core.outputs import CompletionOutput, Logprob, RequestOutput
from lorgnette.inputs.frontend import CheckedRequest
from lorgnette.inputs.tokenizer import Tokenizer
from lorgnette.server.protocol import CompletionBody, GenerationBody
from lorgnette.server.responses import Json
from lorgnette.server.settings import Settings

# The candidates at one position, by token id.
LogprobRow = dict[int, Logprob]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


def finite_logprob(logprob: Logprob) -> float:
    return max(logprob.logprob, _LOWEST_LOGPROB)


class ChoiceWriter:
    id_prefix: str
    response_object: str  # the `object` of a whole response
    chunk_object: str  # the `object` of a stream's chunks

    def __init__(self, body: GenerationBody, tokenizer: Tokenizer, settings: Settings) -> None:
        self.body = body
        self._tokenizer = tokenizer
        self._names_tokens_by_id = settings.return_tokens_as_token_ids
        if body.return_tokens_as_token_ids is not None:
            self._names_tokens_by_id = body.return_tokens_as_token_ids

    def choices(
        self, index: int, output: RequestOutput, answer: CompletionOutput, *, is_first: bool
    ) -> list[Json]:
        """Returns one for a whole answer. A delta may give several, each for a chunk of its own."""
        raise NotImplementedError

    def top_level_fields(self, output: RequestOutput) -> Json:
        """What a whole response, or a stream's first chunk, has beside its choices."""
        return {}

    def reasoning_tokens(self) -> int | None:
        """Those of all choices so far, or None if reasoning is not told apart."""
        return None

    def _common_fields(self, index: int, answer: CompletionOutput) -> Json:
        return {
            "index": index,
            "finish_reason": answer.finish_reason,
            "stop_reason": answer.stop_reason,
            "token_ids": answer.token_ids if self.body.return_token_ids else None,
        }

    def _prompt_fields(self, output: RequestOutput) -> Json:
        fields: Json = {"prompt_token_ids": None, "prompt_logprobs": None}
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = list(map(_prompt_logprobs, output.prompt_logprobs or ()))
        return fields

    def _token_name(self, token: int) -> str:
        if self._names_tokens_by_id:
            return f"token_id:{token}"
        return self._tokenizer.decode(token)


def _prompt_logprobs(row: LogprobRow | None) -> dict[int, Json] | None:
    """One position of `prompt_logprobs`, in vLLM's form. The first has no logprobs."""
    if row is None:
        return None
    return {
        token: {
            "logprob": finite_logprob(entry),
            "rank": entry.rank,
            "decoded_token": entry.decoded_token,
        }
        for token, entry in row.items()
    }


class CompletionChoiceWriter(ChoiceWriter):
    id_prefix = "cmpl"
    response_object = "text_completion"
    chunk_object = "text_completion"
    body: CompletionBody

    def __init__(
        self, body: CompletionBody, requests: list[CheckedRequest], settings: Settings
    ) -> None:
        super().__init__(body, requests[0].prompt.reader.tokenizer, settings)
        self._requests = requests
        self._text_lengths: Counter[int] = Counter()  # the characters so far, by choice

    def choices(
        self, index: int, output: RequestOutput, answer: CompletionOutput, *, is_first: bool
    ) -> list[Json]:
        text = answer.text
        tokens = answer.token_ids
        rows: Sequence[LogprobRow | None] = answer.logprobs or []
        num_added_tokens = 0
        if is_first and self.body.echo:
            prompt = output.prompt
            if prompt is None:
                prompt = self._tokenizer.decode(output.prompt_token_ids)
            request = self._requests[index // self._requests[0].params.n]
            num_added_tokens = request.prompt.num_added_tokens
            text = prompt + text
            tokens = output.prompt_token_ids + tokens
            rows = [*(output.prompt_logprobs or ()), *rows]

        choice = self._common_fields(index, answer)
        choice["text"] = text
        choice["logprobs"] = None
        if self.body.logprobs is not None:
            choice["logprobs"] = self._logprobs(index, tokens, rows, num_added_tokens)
        if is_first:
            choice |= self._prompt_fields(output)
        return [choice]

    def _logprobs(
        self,
        index: int,
        tokens: list[int],
        rows: Sequence[LogprobRow | None],
        num_added_tokens: int,
    ) -> Json:
        """The tokens that the tokenizer added, such as BOS, come first and are not in the text."""
        offsets = []
        token_logprobs: list[float | None] = []
        top_logprobs: list[dict[str, float] | None] = []
        for position, (token, row) in enumerate(zip(tokens, rows, strict=True)):
            offsets.append(self._text_lengths[index])
            if position >= num_added_tokens:
                self._text_lengths[index] += len(self._tokenizer.decode(token))
            if row:
                token_logprobs.append(finite_logprob(row[token]))
                top_logprobs.append(self._top_logprobs(token, row))
            else:  # Nothing predicts the prompt's first token.
                token_logprobs.append(None)
                top_logprobs.append(None)
        names = list(map(self._token_name, tokens))
        if not self._names_tokens_by_id:
            names[:num_added_tokens] = [""] * num_added_tokens
        return {
            "tokens": names,
            "token_logprobs": token_logprobs,
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }

    def _top_logprobs(self, chosen: int, row: LogprobRow) -> dict[str, float]:
        """As in vLLM, the chosen token comes first, and then the likeliest."""
        by_name: dict[str, float] = {}
        for token in sorted(row, key=lambda token: (token != chosen, -row[token].logprob)):
            # Tokens that hold part of a character share one name, which the first of them keeps.
            by_name.setdefault(self._token_name(token), finite_logprob(row[token]))
        return by_name
