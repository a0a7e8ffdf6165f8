"""Writes the `choices` of a response, for chat and for completions.

A writer takes a whole answer or a delta of one. `is_first` is true for a whole answer, and for the
first delta of each choice in a stream.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from lorgnette.core.outputs import CompletionOutput, Logprob, RequestOutput
from lorgnette.inputs.tokenizer import Tokenizer
from lorgnette.server.protocol import ChatBody, CompletionBody, GenerationBody
from lorgnette.server.responses import Json

# The candidates at one position, by token id.
LogprobRow = dict[int, Logprob]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


def _finite(logprob: Logprob) -> float:
    return max(logprob.logprob, _LOWEST_LOGPROB)


class ChoiceWriter:
    id_prefix: str
    response_object: str  # the `object` of a whole response
    chunk_object: str  # the `object` of a stream's chunks

    def __init__(self, body: GenerationBody, tokenizer: Tokenizer) -> None:
        self.body = body
        self._tokenizer = tokenizer

    def choice(
        self, index: int, output: RequestOutput, answer: CompletionOutput, *, is_first: bool
    ) -> Json:
        choice: Json = {
            "index": index,
            "finish_reason": answer.finish_reason,
            "stop_reason": answer.stop_reason,
        }
        if self.body.return_token_ids:
            choice["token_ids"] = answer.token_ids
        return choice

    def top_level_fields(self, output: RequestOutput) -> Json:
        """What a whole response, or a stream's first chunk, has beside its choices."""
        return {}

    def _prompt_fields(self, output: RequestOutput) -> Json:
        fields: Json = {}
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = list(map(_prompt_logprobs, output.prompt_logprobs or ()))
        return fields

    def _token_name(self, token: int) -> str:
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._tokenizer.decode(token)


def _prompt_logprobs(row: LogprobRow | None) -> dict[int, Json] | None:
    """One position of `prompt_logprobs`, in vLLM's form. The first has no logprobs."""
    if row is None:
        return None
    return {
        token: {"logprob": _finite(entry), "rank": entry.rank, "decoded_token": entry.decoded_token}
        for token, entry in row.items()
    }


class ChatChoiceWriter(ChoiceWriter):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatBody

    def choice(
        self, index: int, output: RequestOutput, answer: CompletionOutput, *, is_first: bool
    ) -> Json:
        choice = super().choice(index, output, answer, is_first=is_first)
        message = {"content": answer.text}
        if is_first:
            message = {"role": "assistant", "content": self._echoed_text + answer.text}
        key = "delta" if self.body.stream else "message"
        choice[key] = message
        choice["logprobs"] = None
        if self.body.logprobs:
            positions = zip(answer.token_ids, answer.logprobs or (), strict=False)
            content = [self._position_logprobs(token, row) for token, row in positions]
            choice["logprobs"] = {"content": content}
        return choice

    def top_level_fields(self, output: RequestOutput) -> Json:
        return self._prompt_fields(output)

    @cached_property
    def _echoed_text(self) -> str:
        """With `echo`, an answer starts with the assistant's message that it continues."""
        last_message = self.body.messages[-1]
        if not self.body.echo or last_message["role"] != "assistant":
            return ""
        content = last_message.get("content") or ""
        if isinstance(content, str):
            return content
        return "\n".join(map(_text_of_part, content))

    def _position_logprobs(self, token: int, row: LogprobRow) -> Json:
        ranked = sorted(row, key=lambda candidate: row[candidate].rank or 0)
        count = self.body.top_logprobs or 0
        if count != -1:  # -1 asks for all.
            ranked = ranked[:count]
        position = self._token_logprob(token, row)
        position["top_logprobs"] = [self._token_logprob(candidate, row) for candidate in ranked]
        return position

    def _token_logprob(self, token: int, row: LogprobRow) -> Json:
        return {
            "token": self._token_name(token),
            "logprob": _finite(row[token]),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


def _text_of_part(part: str | Json) -> str:
    if isinstance(part, str):
        return part
    text = part.get("text")
    # An image part may hold anything under this key, and only strings count against the limits.
    return text if isinstance(text, str) else ""


class CompletionChoiceWriter(ChoiceWriter):
    id_prefix = "cmpl"
    response_object = "text_completion"
    chunk_object = "text_completion"
    body: CompletionBody

    def __init__(self, body: CompletionBody, tokenizer: Tokenizer) -> None:
        super().__init__(body, tokenizer)
        self._text_lengths: Counter[int] = Counter()  # the characters so far, by choice

    def choice(
        self, index: int, output: RequestOutput, answer: CompletionOutput, *, is_first: bool
    ) -> Json:
        text = answer.text
        tokens = answer.token_ids
        rows: Sequence[LogprobRow | None] = answer.logprobs or []
        if is_first and self.body.echo:
            prompt = output.prompt or self._tokenizer.decode(output.prompt_token_ids)
            text = prompt + text
            tokens = output.prompt_token_ids + tokens
            rows = [*(output.prompt_logprobs or ()), *rows]

        choice = super().choice(index, output, answer, is_first=is_first)
        choice["text"] = text
        choice["logprobs"] = None
        if self.body.logprobs is not None:
            choice["logprobs"] = self._logprobs(index, tokens, rows)
        if is_first:
            choice |= self._prompt_fields(output)
        return choice

    def _logprobs(self, index: int, tokens: list[int], rows: Sequence[LogprobRow | None]) -> Json:
        offsets = []
        token_logprobs: list[float | None] = []
        top_logprobs: list[dict[str, float] | None] = []
        for token, row in zip(tokens, rows, strict=True):
            offsets.append(self._text_lengths[index])
            self._text_lengths[index] += len(self._tokenizer.decode(token))
            if row:
                token_logprobs.append(_finite(row[token]))
                top_logprobs.append(self._top_logprobs(row))
            else:  # Nothing predicts the prompt's first token.
                token_logprobs.append(None)
                top_logprobs.append(None)
        return {
            "tokens": list(map(self._token_name, tokens)),
            "token_logprobs": token_logprobs,
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }

    def _top_logprobs(self, row: LogprobRow) -> dict[str, float]:
        # Tokens that hold part of a character share one name. The likeliest comes last, and so it
        # keeps that name.
        tokens = sorted(row, key=lambda token: _finite(row[token]))
        return {self._token_name(token): _finite(row[token]) for token in tokens}
