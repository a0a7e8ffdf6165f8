"""A frontend with its engine in this process, for `LLM` and for converting documents."""

from lorgnette.engine.engine import Engine
from lorgnette.inputs.frontend import CheckedRequest, Frontend
from lorgnette.inputs.raw_request import RawRequest


class Runtime:
    """Creating it loads the weights. The engine runs on whichever thread calls it."""

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend
        self.engine = Engine(frontend.family, frontend.args)
        self.max_model_len = self.engine.max_model_len
        self.engine.adapters.load(frontend.default_adapters())

    def prepare(self, requests: list[RawRequest]) -> list[CheckedRequest]:
        return self.frontend.prepare(requests, self.max_model_len)
