"""The routes for chat and for completions."""

from functools import partial

from fastapi import APIRouter, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from lorgnette.server.chat_choices import ChatChoiceWriter
from lorgnette.server.choices import CompletionChoiceWriter
from lorgnette.server.context import ContextDep
from lorgnette.server.preparing import prepare_batch, prepare_chat, prepare_completions
from lorgnette.server.protocol import BatchChatBody, ChatBody, CompletionBody
from lorgnette.server.responder import Responder
from lorgnette.server.responses import Json

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat(body: ChatBody, context: ContextDep) -> Response:
    body.check_extra_fields()
    prepared = await prepare_chat(context, body)
    writer = ChatChoiceWriter([prepared], context.service.settings)
    return await Responder(context, writer, [prepared.request]).respond()


@router.post("/v1/chat/completions/batch")
async def chat_batch(body: BatchChatBody, context: ContextDep) -> Response:
    body.check_extra_fields()
    chats = await prepare_batch(context, body)
    writer = ChatChoiceWriter(chats, context.service.settings)
    return await Responder(context, writer, [each.request for each in chats]).respond()


@router.post("/v1/completions")
async def complete(body: CompletionBody, context: ContextDep) -> Response:
    body.check_extra_fields()
    requests = await prepare_completions(context, body)
    writer = CompletionChoiceWriter(body, requests, context.service.settings)
    return await Responder(context, writer, requests).respond()


@router.post("/invocations")
async def invocations(fields: Json, context: ContextDep) -> Response:
    """SageMaker sends every request to this one route."""
    try:
        if "messages" in fields:
            respond = partial(chat, ChatBody.model_validate(fields))
        else:
            respond = partial(complete, CompletionBody.model_validate(fields))
    except ValidationError as error:
        problems = [each | {"loc": ("body", *each["loc"])} for each in error.errors()]
        raise RequestValidationError(problems) from None
    return await respond(context)
