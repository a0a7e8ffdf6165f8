"""From a request's deltas to the outputs that its `output_kind` asks for."""

from dataclasses import replace

from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.outputs import CompletionOutput, RequestOutput
from lorgnette.core.sampling import RequestOutputKind, SamplingParams


class OutputBuffer:
    """Joins the deltas that are not yet read, so a slow reader costs only its answer's memory."""

    def __init__(self, request_id: str, params: SamplingParams, lora: LoRARequest | None) -> None:
        self._kind = params.output_kind
        self._num_choices = params.n
        self._whole = RequestOutput(request_id, None, [], None, [], False, lora_request=lora)
        self._unread: RequestOutput | None = None

    @property
    def finished(self) -> bool:
        """Whether the last delta has been added. It may not have been taken yet."""
        return self._whole.finished

    def add(self, delta: RequestOutput) -> None:
        if not delta.prompt_token_ids:  # The engine gives the prompt only with its first delta.
            whole = self._whole
            delta = replace(delta, prompt=whole.prompt, prompt_token_ids=whole.prompt_token_ids)
        self._whole = self._whole.joined(delta)
        if self._kind is RequestOutputKind.DELTA:
            self._unread = self._unread.joined(delta) if self._unread else delta
        elif self._kind is RequestOutputKind.CUMULATIVE or self.finished:
            self._unread = self._whole

    def abort(self) -> None:
        """Adds a last delta, which ends each choice that has not yet ended."""
        ended = {choice.index for choice in self._whole.outputs if choice.finished()}
        ends = [
            CompletionOutput(index, "", [], finish_reason="abort")
            for index in range(self._num_choices)
            if index not in ended
        ]
        self.add(replace(self._whole, prompt_logprobs=None, outputs=ends, finished=True))

    def take(self) -> RequestOutput | None:
        """Returns the next output for the caller, or None if there is none yet."""
        output = self._unread
        self._unread = None
        return output
