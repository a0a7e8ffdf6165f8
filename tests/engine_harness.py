"""Lets a test feed the engine itself, below `LLM`."""

from functools import partial

from lorgnette.inputs.frontend import Frontend
from lorgnette.inputs.raw_request import RawRequest
from lorgnette.runtime import Runtime


class EngineHarness(Runtime):
    def __init__(self, args):
        super().__init__(Frontend(args))

    @property
    def family(self):
        return self.frontend.family

    @property
    def adapter_chooser(self):
        return self.frontend.adapter_chooser

    def chat_request(self, request_id, messages, params, lora=None):
        plan = partial(self.frontend.plan_own_chat, messages, lora)
        (checked,) = self.prepare([RawRequest(plan, params, lora, max_tokens_is_default=True)])
        return checked.build(request_id)

    @classmethod
    def of(cls, llm):
        """A harness around the frontend and the engine that an `LLM` has already loaded."""
        harness = cls.__new__(cls)
        vars(harness).update(vars(llm._runtime))
        return harness
