"""Lists the base model and its adapters, and loads and unloads adapters."""

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse

from lorgnette.server.context import ServiceDep
from lorgnette.server.errors import HttpError
from lorgnette.server.protocol import LoadBody, UnloadBody
from lorgnette.server.responses import Json
from lorgnette.server.service import Service

router = APIRouter()


@router.get("/v1/models")
async def models(service: ServiceDep) -> Json:
    cards = []
    for name in service.served_model_names:
        cards.append(_model_card(service, name, root=service.args.model, parent=None))
    for name, path in service.adapters.paths().items():
        cards.append(_model_card(service, name, root=path, parent=service.model_name))
    return {"object": "list", "data": cards}


@router.get("/v1/models/{name:path}")
async def model(name: str, service: ServiceDep) -> Json:
    """A name may hold slashes, as a hub id does."""
    if not name:
        raise HttpError(404, "The path names no model. /v1/models lists them.", "model")
    if name in service.served_model_names:
        return _model_card(service, name, root=service.args.model, parent=None)
    root = await service.adapters.path_of(name)
    return _model_card(service, name, root=root, parent=service.model_name)


@router.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
async def load_adapter(body: LoadBody, service: ServiceDep) -> str:
    _check_updating_allowed(service)
    body.check_extra_fields()
    await service.adapters.load(body.lora_name, body.lora_path, replace=bool(body.load_inplace))
    return f"Success: LoRA adapter '{body.lora_name}' added successfully."


@router.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
async def unload_adapter(body: UnloadBody, service: ServiceDep) -> str:
    _check_updating_allowed(service)
    body.check_extra_fields()
    await service.adapters.unload(body.lora_name)
    return f"Success: LoRA adapter '{body.lora_name}' removed successfully."


def _model_card(service: Service, name: str, *, root: str, parent: str | None) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "lorgnette",
        "root": root,
        "parent": parent,
        "max_model_len": service.runtime.max_model_len,
        "permission": [_permission(name, service.started_at)],
    }


def _permission(name: str, created: int) -> Json:
    """OpenAI has dropped this object, but vLLM still sends it, and older clients require it."""
    return {
        "id": f"modelperm-{name}",
        "object": "model_permission",
        "created": created,
        "allow_create_engine": False,
        "allow_sampling": True,
        "allow_logprobs": True,
        "allow_search_indices": False,
        "allow_view": True,
        "allow_fine_tuning": False,
        "organization": "*",
        "group": None,
        "is_blocking": False,
    }


def _check_updating_allowed(service: Service) -> None:
    if not service.settings.allow_runtime_lora_updating:
        raise HttpError(
            404, "This route is off. Start the server with --allow-runtime-lora-updating."
        )
