"""The `choices` of a reply. Each function takes a whole answer or the new part of one."""

from collections import Counter
from collections.abc import Sequence

from lorgnette.core.outputs import CompletionOutput, Logprob, RequestOutput
from lorgnette.inputs.tokenizer import Tokenizer
from lorgnette.server.protocol import ChatBody, CompletionBody, Generation
from lorgnette.server.responses import Json

_LOWEST = -9999.0  # JSON has no infinity


class Writer:
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, body: Generation, tokenizer: Tokenizer) -> None:
        self.body, self._tokenizer = body, tokenizer

    def choice(
        self, index: int, output: RequestOutput, answer: CompletionOutput, *, first: bool
    ) -> Json:
        extras = {"token_ids": answer.token_ids} if self.body.return_token_ids else {}
        return {
            "index": index,
            "finish_reason": answer.finish_reason,
            "stop_reason": answer.stop_reason,
        } | extras

    def extras(self, output: RequestOutput) -> Json:
        """Those of the reply, or of its first chunk."""
        return {}

    def _about_prompt(self, output: RequestOutput) -> Json:
        extras: Json = (
            {"prompt_token_ids": output.prompt_token_ids} if self.body.return_token_ids else {}
        )
        if self.body.prompt_logprobs is not None:
            extras["prompt_logprobs"] = [
                row
                and {
                    token: vars(each) | {"logprob": max(each.logprob, _LOWEST)}
                    for token, each in row.items()
                }
                for row in output.prompt_logprobs or ()
            ]
        return extras

    def _name(self, token: int) -> str:
        return (
            f"token_id:{token}"
            if self.body.return_tokens_as_token_ids
            else self._tokenizer.decode(token)
        )


class ChatWriter(Writer):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def choice(
        self, index: int, output: RequestOutput, answer: CompletionOutput, *, first: bool
    ) -> Json:
        message = (
            {"role": "assistant", "content": self._echo() + answer.text}
            if first
            else {"content": answer.text}
        )
        rows = zip(answer.token_ids, answer.logprobs or (), strict=False)
        logprobs = (
            {"content": [self._scored(*each) for each in rows]} if self.body.logprobs else None
        )
        own = {"delta" if self.body.stream else "message": message, "logprobs": logprobs}
        return super().choice(index, output, answer, first=first) | own

    def extras(self, output: RequestOutput) -> Json:
        return self._about_prompt(output)

    def _echo(self) -> str:
        last = self.body.messages[-1]
        content = last.get("content") if self.body.echo and last["role"] == "assistant" else None
        parts = content if isinstance(content, list) else [content or ""]
        return "\n".join(
            part if isinstance(part, str) else str(part.get("text", "")) for part in parts
        )

    def _scored(self, token: int, row: dict[int, Logprob]) -> Json:
        def entry(token: int) -> Json:
            spelling = list(self._tokenizer.token_bytes(token))
            return {
                "token": self._name(token),
                "logprob": max(row[token].logprob, _LOWEST),
                "bytes": spelling,
            }

        count = self.body.top_logprobs or 0
        ranked = sorted(row, key=lambda each: row[each].rank or 0)[: None if count == -1 else count]
        return entry(token) | {"top_logprobs": list(map(entry, ranked))}


class TextWriter(Writer):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    body: CompletionBody

    def __init__(self, body: Generation, tokenizer: Tokenizer) -> None:
        super().__init__(body, tokenizer)
        self._offsets: Counter[int] = Counter()

    def choice(
        self, index: int, output: RequestOutput, answer: CompletionOutput, *, first: bool
    ) -> Json:
        text, tokens = answer.text, answer.token_ids
        rows: Sequence[dict[int, Logprob] | None] = answer.logprobs or []
        if first and self.body.echo:
            text = (output.prompt or self._tokenizer.decode(output.prompt_token_ids)) + text
            tokens, rows = (
                output.prompt_token_ids + tokens,
                [*(output.prompt_logprobs or ()), *rows],
            )
        logprobs = None if self.body.logprobs is None else self._scored(index, tokens, rows)
        own = {"text": text, "logprobs": logprobs} | (self._about_prompt(output) if first else {})
        return super().choice(index, output, answer, first=first) | own

    def _scored(
        self, index: int, tokens: list[int], rows: Sequence[dict[int, Logprob] | None]
    ) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(self._tokenizer.decode(token))
        values = [
            {t: max(each.logprob, _LOWEST) for t, each in row.items()} if row else None
            for row in rows
        ]
        return {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": [
                row and row[token] for token, row in zip(tokens, values, strict=True)
            ],
            # Bytes of unfinished characters share a name, and the likeliest keeps it.
            "top_logprobs": [
                row and {self._name(t): row[t] for t in sorted(row, key=row.__getitem__)}
                for row in values
            ],
            "text_offset": offsets,
        }
