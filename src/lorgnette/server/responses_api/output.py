"""Builds the `output` of a response from the pieces of its answer, and the events that tell of it.

One item is open at a time. Its events are: added, any number of deltas, and done.
"""

import uuid

from lorgnette.server.parsing.pieces import (
    ArgumentsText,
    CallStart,
    ContentText,
    Piece,
    ReasoningText,
)
from lorgnette.server.responses import Json


class _Item:
    def __init__(self, output_index: int, id_prefix: str) -> None:
        self.status = "in_progress"
        self._output_index = output_index
        self._id = f"{id_prefix}_{uuid.uuid4().hex}"
        self._texts: list[str] = []

    def to_json(self) -> Json:
        raise NotImplementedError

    def open(self) -> list[Json]:
        return [self._item_event("added")]

    def extend(self, text: str, logprobs: list[Json]) -> Json:
        raise NotImplementedError

    def close(self, status: str) -> list[Json]:
        self.status = status
        return [self._item_event("done")]

    @property
    def _text(self) -> str:
        return "".join(self._texts)

    def _item_event(self, step: str) -> Json:
        return {
            "type": f"response.output_item.{step}",
            "output_index": self._output_index,
            "item": self.to_json(),
        }

    def _event(self, kind: str, **fields: object) -> Json:
        place = {"item_id": self._id, "output_index": self._output_index}
        return {"type": f"response.{kind}"} | place | fields


class _TextItem(_Item):
    """An item with one part of text. The part is announced apart from the item."""

    part_type: str

    def open(self) -> list[Json]:
        return [*super().open(), self._part_event("content_part.added", part=self._part())]

    def extend(self, text: str, logprobs: list[Json]) -> Json:
        self._texts.append(text)
        return self._part_event(f"{self.part_type}.delta", delta=text)

    def close(self, status: str) -> list[Json]:
        part_done = self._part_event("content_part.done", part=self._part())
        return [self._text_done(), part_done, *super().close(status)]

    def _text_done(self) -> Json:
        return self._part_event(f"{self.part_type}.done", text=self._text)

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self._text}

    def _content(self) -> list[Json]:
        return [] if self.status == "in_progress" else [self._part()]

    def _part_event(self, kind: str, **fields: object) -> Json:
        return self._event(kind, content_index=0, **fields)


class _ReasoningItem(_TextItem):
    part_type = "reasoning_text"

    def __init__(self, output_index: int) -> None:
        super().__init__(output_index, "rs")

    def to_json(self) -> Json:
        fields: Json = {"id": self._id, "type": "reasoning", "status": self.status}
        return fields | {"summary": [], "content": self._content()}


class _MessageItem(_TextItem):
    part_type = "output_text"

    def __init__(self, output_index: int) -> None:
        super().__init__(output_index, "msg")
        self._logprobs: list[Json] = []

    def to_json(self) -> Json:
        fields: Json = {"id": self._id, "type": "message", "status": self.status}
        return fields | {"role": "assistant", "content": self._content()}

    def extend(self, text: str, logprobs: list[Json]) -> Json:
        self._logprobs += logprobs
        return super().extend(text, logprobs) | {"logprobs": logprobs}

    def _text_done(self) -> Json:
        return super()._text_done() | {"logprobs": self._logprobs}

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": list(self._logprobs)}


class _CallItem(_Item):
    def __init__(self, output_index: int, start: CallStart) -> None:
        super().__init__(output_index, "fc")
        self._start = start

    def to_json(self) -> Json:
        fields = {"id": self._id, "type": "function_call", "status": self.status}
        return fields | {
            "call_id": self._start.id,
            "name": self._start.name,
            "arguments": self._text,
        }

    def extend(self, text: str, logprobs: list[Json]) -> Json:
        self._texts.append(text)
        return self._event("function_call_arguments.delta", delta=text)

    def close(self, status: str) -> list[Json]:
        done = self._event(
            "function_call_arguments.done", name=self._start.name, arguments=self._text
        )
        return [done, *super().close(status)]


class Output:
    """Each method returns the events of what it did."""

    def __init__(self) -> None:
        self._items: list[_Item] = []
        self._unsent_logprobs: list[Json] = []  # those of tokens whose text has not come yet

    def to_json(self) -> list[Json]:
        return [item.to_json() for item in self._items]

    def add(self, pieces: list[Piece], logprobs: list[Json]) -> list[Json]:
        """`logprobs` are those of the tokens that gave the pieces. Only a message shows them."""
        self._unsent_logprobs += logprobs
        events = []
        for piece in pieces:
            events += self._open_item_for(piece)
            if not isinstance(piece, CallStart):
                events.append(self._items[-1].extend(piece.text, self._unsent_logprobs))
                self._unsent_logprobs = []
        return events

    def finish(self, status: str) -> list[Json]:
        events = []
        if not self._items:  # Clients look for a message, even if the model wrote nothing.
            events = self.add([ContentText("")], [])
        return events + self._items[-1].close(status)

    def _open_item_for(self, piece: Piece) -> list[Json]:
        last = self._items[-1] if self._items else None
        index = len(self._items)
        item: _Item
        match piece:
            case ReasoningText() if not isinstance(last, _ReasoningItem):
                item = _ReasoningItem(index)
            case ContentText() if not isinstance(last, _MessageItem):
                item = _MessageItem(index)
            case CallStart():
                item = _CallItem(index, piece)
            case ReasoningText() | ContentText() | ArgumentsText():
                return []
        events = last.close("completed") if last else []
        self._items.append(item)
        return events + item.open()
