"""What a failed request to the hub means, and what the user can do about it."""

from http import HTTPStatus

from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from lorgnette.checkpoints.hub_address import HubAddress
from lorgnette.core.errors import CheckpointError

_LONGEST_QUOTE = 300


def refusal(address: HubAddress, error: Exception) -> CheckpointError:
    """Returns the error for a download that failed with no cached copy to use instead."""
    error = _unwrapped(error)
    if isinstance(error, GatedRepoError):
        return CheckpointError(
            f"{address.repository} is gated. Accept its terms on the hub and set HF_TOKEN."
        )
    if isinstance(error, RevisionNotFoundError):
        return CheckpointError(
            f"{address.repository} has no revision {address.revision or 'main'!r}. "
            "Name a branch, tag or commit."
        )
    if isinstance(error, RepositoryNotFoundError):
        return CheckpointError(
            f"{address} is neither a folder nor a hub repository. "
            "Check the spelling; a private one needs HF_TOKEN."
        )
    return CheckpointError(
        f"{address} is not a folder, and cannot be downloaded: {cause(error)}. {_remedy(error)}"
    )


def cause(error: Exception) -> str:
    """Returns a clause that says what went wrong."""
    error = _unwrapped(error)
    if isinstance(error, HfHubHTTPError):
        return describe_answer(error)
    return _first_line(str(error)) or type(error).__name__


def describe_answer(error: HfHubHTTPError) -> str:
    response = error.response
    text = f"the hub answered {response.status_code} {response.reason_phrase}".rstrip()
    if error.server_message:
        text += f" ({_first_line(error.server_message)})"
    return text


def is_transient(error: HfHubHTTPError) -> bool:
    response = error.response
    return response.is_server_error or response.status_code == HTTPStatus.TOO_MANY_REQUESTS


def requested_wait(error: HfHubHTTPError) -> int:
    """Returns the seconds after which the hub wants the next request, or 0 if it does not say."""
    headers = error.response.headers
    limit = parse_ratelimit_headers(headers)
    if limit is not None and limit.remaining == 0:
        return limit.reset_in_seconds
    retry_after = headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdecimal() else 0


def _remedy(error: Exception) -> str:
    if not isinstance(error, HfHubHTTPError):
        return "Check the connection and the room in the cache, or name a local folder."
    status = error.response.status_code
    if status == HTTPStatus.UNAUTHORIZED:
        return "Set HF_TOKEN to a valid token, or run `hf auth login`."
    if status == HTTPStatus.FORBIDDEN:
        return "Give your token access to this repository, or set HF_TOKEN to one that has it."
    if status == HTTPStatus.NOT_FOUND:
        return "Check the spelling, and HF_ENDPOINT if it is set."
    seconds = requested_wait(error)
    when = f"in {seconds} s" if seconds else "later"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return f"Try again {when}. With HF_TOKEN set, the hub allows more requests."
    return f"Try again {when}, or name a local folder."


def _unwrapped(error: Exception) -> Exception:
    """The library reports most failures as a file that is not in the cache, with the cause."""
    if isinstance(error, LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        return error.__cause__
    return error


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:_LONGEST_QUOTE].rstrip(".")
