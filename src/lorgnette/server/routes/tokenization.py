"""The tokenizer's routes. Their work, writing the response included, is done on a thread."""

from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Response

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.inputs.frontend import Frontend
from lorgnette.server.context import ContextDep, RequestContext
from lorgnette.server.errors import HttpError
from lorgnette.server.fields import REFUSED_FIELDS
from lorgnette.server.files import with_pages_for_files
from lorgnette.server.planning import plan_chat
from lorgnette.server.protocol import DetokenizeBody, TokenizeBody
from lorgnette.server.responses import JsonResponse

router = APIRouter()

_SEND_MESSAGES = "It shapes a chat, so send messages in place of prompt."
# Each would change a chat's tokens, and has nothing to act on in a raw prompt.
_CHAT_FIELDS = ("chat_template", "documents", "reasoning_effort", "tool_choice", "tools")


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, context: ContextDep) -> Response:
    body.check_extra_fields()
    lora = await context.service.adapters.find(body.model)
    if body.messages:
        body.messages = await with_pages_for_files(context, body.messages, lora)
    return await context.run_blocking(partial(_tokenize, body, context, lora))


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, context: ContextDep) -> Response:
    body.check_extra_fields()
    lora = await context.service.adapters.find(body.model)
    return await context.run_blocking(partial(_detokenize, body, context.service.frontend, lora))


@router.get("/tokenizer_info")
async def tokenizer_info(context: ContextDep) -> Response:
    if not context.service.settings.enable_tokenizer_info_endpoint:
        raise HttpError(
            404, "This route is off. Start the server with --enable-tokenizer-info-endpoint."
        )
    return await context.run_blocking(partial(_tokenizer_info, context.service.frontend))


def _tokenizer_info(frontend: Frontend) -> Response:
    """Gives tokenizer_config.json, with the special tokens and the chat template in use."""
    info = {"tokenizer_class": "PreTrainedTokenizerFast"}
    for key, value in frontend.family.checkpoint.tokenizer_config.items():
        # These keys hold paths on the machine that saved the tokenizer, which may be this one.
        if value is not None and not key.endswith(("_file", "_path")):
            info[key] = value
    tokenizer = frontend.reader.tokenizer
    info |= tokenizer.special_tokens_map
    if tokenizer.chat_template:
        info["chat_template"] = tokenizer.chat_template
    return JsonResponse(info)


def _tokenize(body: TokenizeBody, context: RequestContext, lora: LoRARequest | None) -> Response:
    reader = context.service.frontend.chat_reader(body.messages or [], lora)
    # By default, special tokens are added to a prompt but not to messages, as when generating.
    if body.prompt is not None and body.messages is None:
        _refuse_chat_fields(body)
        add_special_tokens = body.add_special_tokens is not False
        token_ids = reader.tokenize(body.prompt, add_special_tokens=add_special_tokens)
    elif body.messages is not None and body.prompt is None:
        add_special_tokens = bool(body.add_special_tokens)
        prompt = plan_chat(
            context,
            reader,
            body,
            body.messages,
            cache_salt="",
            add_special_tokens=add_special_tokens,
        )
        token_ids = prompt.token_ids
    else:
        raise InputError("Give either prompt or messages.")

    limit = context.service.settings.max_tokenize_tokens or 0
    if 0 < limit < len(token_ids):
        raise InputError(
            f"The maximum context length of this route is {limit} tokens, by "
            f"--max-tokenize-tokens, but the input has {len(token_ids)}. Send less.",
            "input_tokens",
        )
    token_strs = None
    if body.return_token_strs:
        token_strs = reader.tokenizer.convert_ids_to_tokens(token_ids)
    return JsonResponse(
        {
            "count": len(token_ids),
            "max_model_len": context.service.runtime.max_model_len,
            "tokens": token_ids,
            "token_strs": token_strs,
        }
    )


def _refuse_chat_fields(body: TokenizeBody) -> None:
    for name in _CHAT_FIELDS:
        refusal = replace(REFUSED_FIELDS[name], remedy=_SEND_MESSAGES)
        refusal.check(name, getattr(body, name))


def _detokenize(body: DetokenizeBody, frontend: Frontend, lora: LoRARequest | None) -> Response:
    last_token = frontend.family.decoder.vocab_size - 1
    token_ids = [checks.integer("each of tokens", token, 0, last_token) for token in body.tokens]
    # Unlike `decode`, `decode_batch` releases the GIL.
    tokenizer = frontend.reader_for(lora, has_images=False).family.checkpoint.tokenizer
    (text,) = tokenizer.decode_batch([token_ids], skip_special_tokens=False)
    return JsonResponse({"prompt": text})
