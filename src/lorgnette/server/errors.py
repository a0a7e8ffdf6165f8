"""Turns any exception into an HTTP status and OpenAI's error object."""

import logging
from collections.abc import Mapping, Sequence

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from lorgnette.core import checks
from lorgnette.core.errors import EngineError, InputError
from lorgnette.server.responses import Json, JsonResponse

log = logging.getLogger(__name__)

RETRY_SOON = {"Retry-After": "1"}  # the headers of a refusal that will not last

_ERROR_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
}
# The client chooses the names of fields, so a message repeats only this many characters of one.
_LONGEST_FIELD_NAME = 100
_LONGEST_DETAIL = 200  # characters of a message from FastAPI or Starlette


class HttpError(Exception):
    """An error as the client sees it. `param` names the request's field at fault."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status = status
        self.message = message
        self.param = param
        self.headers = headers

    def body(self) -> Json:
        if self.status >= 500:
            error_type = "InternalServerError"
        else:
            error_type = _ERROR_TYPES.get(self.status, "BadRequestError")
        return {
            "error": {
                "message": self.message,
                "type": error_type,
                "param": self.param,
                "code": self.status,
            }
        }

    def response(self) -> Response:
        return JsonResponse(self.body(), self.status, self.headers)


def to_http_error(error: Exception) -> HttpError:
    """An unexpected exception goes to the log, and the client learns nothing of it."""
    match error:
        case HttpError():
            return error
        case InputError():
            return HttpError(400, str(error), error.param)
        case EngineError():
            return HttpError(503, str(error))
        case RequestValidationError():
            return _from_validation_error(error)
        case HTTPException():
            return _from_framework_error(error)
    log.error("A request failed.", exc_info=error)
    return HttpError(500, "The server failed on this request. Its log has the cause.")


def _from_framework_error(error: HTTPException) -> HttpError:
    if error.status_code == 400 and isinstance(error.__cause__, ValueError | RecursionError):
        return HttpError(
            400,
            "The body is not JSON in UTF-8, is nested too deeply, "
            "or has a number with too many digits. Correct it.",
        )
    cause = error.detail[:_LONGEST_DETAIL].rstrip(".")
    message = f"{cause}. See /openapi.json for the routes and their forms."
    return HttpError(error.status_code, message, headers=error.headers)


def _most_telling(problems: Sequence[Json]) -> Json:
    """Returns one problem of the first wrong field.

    A field with several forms has a problem for each. The client meant the form that its value
    went deepest into.
    """
    field = problems[0]["loc"][:2]
    of_field = [problem for problem in problems if problem["loc"][:2] == field]
    return max(of_field, key=lambda problem: len(problem["loc"]))


def _from_validation_error(error: RequestValidationError) -> HttpError:
    problem = _most_telling(error.errors())
    # The location starts with "body". Keys, indices and the branches of unions follow.
    location = [str(step)[:_LONGEST_FIELD_NAME] for step in problem["loc"][1:]]
    if problem["type"] == "json_invalid":
        cause = problem["ctx"]["error"]
        return HttpError(400, f"The body is not JSON: {cause} at character {location[-1]}.")
    if problem["type"] == "value_error" and isinstance(problem["ctx"]["error"], InputError):
        return to_http_error(problem["ctx"]["error"])  # One of our own validators raised it.
    if not location:
        return HttpError(
            400, "The body must be a JSON object, sent with Content-Type: application/json."
        )
    path = ".".join(location)[:_LONGEST_FIELD_NAME]
    message = f"{path}: {problem['msg']}"
    if problem["type"] != "missing":
        message += f", got {checks.show(problem['input'])}"
    return HttpError(400, f"{message}.", location[0])
