"""/v1/responses."""

from fastapi import APIRouter, Response

from lorgnette.server.context import ContextDep
from lorgnette.server.errors import HttpError
from lorgnette.server.preparing import prepare_chat
from lorgnette.server.responses_api.protocol import STORES_NOTHING, ResponsesBody
from lorgnette.server.responses_api.responder import ResponsesResponder

router = APIRouter()


@router.post("/v1/responses")
async def respond(body: ResponsesBody, context: ContextDep) -> Response:
    body.check_extra_fields()
    chat = await prepare_chat(context, await context.run_blocking(body.to_chat))
    return await ResponsesResponder(context, body, chat).respond()


@router.api_route(
    "/v1/responses/{stored:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False
)
async def stored_response() -> Response:
    raise HttpError(404, STORES_NOTHING)
