"""The routes that generate nothing: models, adapters, tokens, health, metrics and the web page."""

from importlib.resources import files
from typing import Literal

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from lorgnette import __version__
from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.server.generation import plan_chat
from lorgnette.server.protocol import DetokenizeBody, LoadBody, TokenizeBody, UnloadBody
from lorgnette.server.responses import HttpError, Json, Reply
from lorgnette.server.service import Service, TheService, ThisCall

router = APIRouter()

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


@router.get("/health")
@router.get("/ping")
async def health(service: TheService) -> Response:
    service.client.check()
    return Response()


@router.get("/version")
async def version() -> Json:
    return {"version": __version__}


@router.get("/metrics")
async def metrics(service: TheService) -> Response:
    return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def models(service: TheService) -> Json:
    card = {"object": "model", "created": service.started, "owned_by": "lorgnette"}
    rows: list[tuple[str, str, str | None]] = [
        (name, service.args.model, None) for name in service.names
    ]
    rows += [(name, path, service.names[0]) for name, path in service.adapters.paths.copy().items()]
    length = service.runtime.max_model_len
    cards = [
        {"id": name, **card, "root": root, "parent": parent, "max_model_len": length}
        for name, root, parent in rows
    ]
    return {"object": "list", "data": cards}


@router.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
async def load_adapter(body: LoadBody, service: TheService) -> str:
    _check_updating(service)
    body.check_extras()
    await service.adapters.load(body.lora_name, body.lora_path, replace=bool(body.load_inplace))
    return f"Success: LoRA adapter '{body.lora_name}' added successfully."


@router.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
async def unload_adapter(body: UnloadBody, service: TheService) -> str:
    _check_updating(service)
    body.check_extras()
    await service.adapters.unload(body.lora_name)
    return f"Success: LoRA adapter '{body.lora_name}' removed successfully."


def _check_updating(service: Service) -> None:
    if not service.settings.allow_runtime_lora_updating:
        raise HttpError(
            404, "This route is off. Start the server with --allow-runtime-lora-updating."
        )


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, call: ThisCall) -> Response:
    body.check_extras()
    front = call.service.front
    await call.service.adapters.find(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise InputError("Give either prompt or messages.")

    def reply() -> Response:
        if body.messages is not None:
            ids = plan_chat(call, body, body.messages, "", bool(body.add_special_tokens)).token_ids
        else:
            ids = front.reader.count(
                body.prompt or "", add_special_tokens=body.add_special_tokens is not False
            )
        names = (
            front.reader.tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None
        )
        return Reply(
            {
                "count": len(ids),
                "max_model_len": call.service.runtime.max_model_len,
                "tokens": ids,
                "token_strs": names,
            }
        )

    return await call.plan(reply)


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, call: ThisCall) -> Response:
    body.check_extras()
    front = call.service.front
    await call.service.adapters.find(body.model)

    def reply() -> Response:
        last = front.family.decoder.vocab_size - 1
        ids = [checks.integer("each of tokens", token, 0, last) for token in body.tokens]
        return Reply(
            {
                "prompt": front.family.checkpoint.tokenizer.decode_batch(
                    [ids], skip_special_tokens=False
                )[0]
            }
        )

    return await call.plan(reply)


@router.get("/", include_in_schema=False)
async def page() -> Response:
    return _file("index.html")


@router.get("/web/{name}", include_in_schema=False)
async def page_part(
    name: Literal["page.css", "page.js", "api.js", "dom.js", "reading.js"],
) -> Response:
    return _file(name)


def _file(name: str) -> Response:
    content = (files("lorgnette.server") / "web" / name).read_bytes()
    return Response(content, headers=_PAGE_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])
