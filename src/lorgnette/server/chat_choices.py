"""Writes the `choices` of a chat: content, reasoning and tool calls, whole or as deltas."""

from lorgnette.core.outputs import CompletionOutput, RequestOutput
from lorgnette.server.choices import ChoiceWriter, LogprobRow, finite_logprob
from lorgnette.server.parsing.answer import AnswerParser
from lorgnette.server.parsing.pieces import (
    ArgumentsText,
    CallStart,
    ContentText,
    Piece,
    ReasoningText,
)
from lorgnette.server.preparing import PreparedChat
from lorgnette.server.protocol import ChatBody
from lorgnette.server.responses import Json
from lorgnette.server.settings import Settings


class ChatChoiceWriter(ChoiceWriter):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatBody

    def __init__(self, chats: list[PreparedChat], settings: Settings) -> None:
        """The chats of a batch differ only in their messages."""
        first = chats[0]
        super().__init__(first.body, first.request.prompt.reader.tokenizer, settings)
        self._chats = chats
        self._role = settings.response_role
        self._parsers: dict[int, AnswerParser] = {}  # by choice

    def choices(
        self, index: int, output: RequestOutput, answer: CompletionOutput, *, is_first: bool
    ) -> list[Json]:
        chat = self._chats[index // self._chats[0].request.params.n]
        if is_first:
            self._parsers[index] = chat.new_parser()
        parser = self._parsers[index]
        earlier_calls = parser.call_count
        pieces = parser.read(answer)
        if is_first and self.body.echo:
            pieces.insert(0, ContentText(_echoed_text(chat.last_message)))

        choice = self._common_fields(index, answer)
        choice["logprobs"] = {"content": self.logprobs(answer)} if self.body.logprobs else None
        # As with OpenAI, the call of a tool that the request named ends with "stop".
        chose_to_call = parser.call_count > 0 and chat.tool_use.mode != "named"
        if chose_to_call and answer.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        if len(self._chats) > 1 and self.body.return_token_ids:
            choice["prompt_token_ids"] = output.prompt_token_ids
        if not self.body.stream:
            return [choice | {"message": self._message(pieces)}]

        deltas = _deltas(pieces, earlier_calls)
        if chat.is_plain:
            deltas[0].setdefault("content", "")
        if is_first:
            deltas[0] = {"role": self._role, "content": ""} | deltas[0]
        *earlier, last = deltas
        unfinished = {"index": index, "finish_reason": None, "stop_reason": None, "logprobs": None}
        return [*(unfinished | {"delta": delta} for delta in earlier), choice | {"delta": last}]

    def top_level_fields(self, output: RequestOutput) -> Json:
        prompt_text = output.prompt if self.body.return_prompt_text else None
        return self._prompt_fields(output) | {"prompt_text": prompt_text}

    def reasoning_tokens(self) -> int | None:
        if all(chat.request.reasoning is None for chat in self._chats):
            return None
        return sum(parser.reasoning_tokens() for parser in self._parsers.values())

    def logprobs(self, answer: CompletionOutput) -> list[Json]:
        positions = zip(answer.token_ids, answer.logprobs or (), strict=False)
        return [self._position_logprobs(token, row) for token, row in positions]

    def _message(self, pieces: list[Piece]) -> Json:
        message: Json = {
            "role": self._role,
            "content": None,
            "reasoning": None,
            "refusal": None,
            "audio": None,
            "function_call": None,
        }
        calls: list[Json] = []
        for piece in pieces:
            match piece:
                case ReasoningText(text):
                    _extend(message, "reasoning", text)
                case ContentText(text):
                    _extend(message, "content", text)
                case CallStart():
                    calls.append(_new_call(piece))
                case ArgumentsText(text):
                    calls[-1]["function"]["arguments"] += text
        if calls:
            message["tool_calls"] = calls
        elif message["reasoning"] is None:
            _extend(message, "content", "")
        return message

    def _position_logprobs(self, token: int, row: LogprobRow) -> Json:
        ranked = sorted(row, key=lambda candidate: row[candidate].rank or 0)
        count = self.body.top_logprobs or 0
        # The row has those that logprob_token_ids asks for, and -1 asks for all.
        if count != -1 and not self.body.logprob_token_ids:
            ranked = ranked[:count]
        position = self._token_logprob(token, row)
        position["top_logprobs"] = [self._token_logprob(candidate, row) for candidate in ranked]
        return position

    def _token_logprob(self, token: int, row: LogprobRow) -> Json:
        return {
            "token": self._token_name(token),
            "logprob": finite_logprob(row[token]),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


def _deltas(pieces: list[Piece], earlier_calls: int) -> list[Json]:
    """Returns at least one. Each tells of at most one call, because clients count on that."""
    deltas: list[Json] = [{}]
    call_index = earlier_calls - 1
    for piece in pieces:
        match piece:
            case ReasoningText(text):
                _extend(deltas[-1], "reasoning", text)
            case ContentText(text):
                _extend(deltas[-1], "content", text)
            case CallStart():
                call_index += 1
                deltas.append({"tool_calls": [{"index": call_index} | _new_call(piece)]})
            case ArgumentsText(text):
                more = {"index": call_index, "function": {"arguments": text}}
                deltas.append({"tool_calls": [more]})
    return [delta for delta in deltas if delta] or [{}]


def _new_call(start: CallStart) -> Json:
    return {"id": start.id, "type": "function", "function": {"name": start.name, "arguments": ""}}


def _extend(fields: Json, key: str, text: str) -> None:
    fields[key] = (fields.get(key) or "") + text


def _echoed_text(last_message: Json) -> str:
    """With `echo`, an answer starts with the assistant's message that it continues."""
    if last_message["role"] != "assistant":
        return ""
    content = last_message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(map(_text_of_part, content))


def _text_of_part(part: str | Json) -> str:
    if isinstance(part, str):
        return part
    text = part.get("text")
    # An image part may hold anything under this key, and only strings count against the limits.
    return text if isinstance(text, str) else ""
