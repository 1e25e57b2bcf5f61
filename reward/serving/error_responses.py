"""The HTTP status and body of each error."""

import logging
import re
import traceback
from http import HTTPStatus

from starlette.exceptions import HTTPException

from reward.errors import InputError, JudgmentError
from reward.serving.schemas import ErrorResponse
from reward.serving.worker import QueueFullError

logger = logging.getLogger(__name__)

# The sentence in which a reader of rows recommends `--columns`. An HTTP client cannot pass a flag.
COLUMNS_ADVICE_PATTERN = re.compile(r"(?<=\. )[\w ,]{1,80} --columns( \w+=NAME)?")
RENAME_ADVICE = (
    "Check the row's keys: feedback has `user_id` and `prompt`, with `chosen` and `rejected`, or with "
    "`response` and one of `rating`, `feedback` and `edit`"
)


def build_error_response(error: Exception) -> tuple[int, ErrorResponse]:
    """Return the status and the body for an error of any type. An unexpected error is also logged."""
    match error:
        case HTTPException():
            return int(error.status_code), ErrorResponse(detail=error.detail)
        case InputError():
            detail = COLUMNS_ADVICE_PATTERN.sub(RENAME_ADVICE, str(error))
            return HTTPStatus.UNPROCESSABLE_CONTENT.value, ErrorResponse(detail=detail)
        case QueueFullError():
            body = ErrorResponse(detail=str(error), cause="its queue is full")
            return HTTPStatus.TOO_MANY_REQUESTS.value, body
        case JudgmentError():
            body = ErrorResponse(detail=str(error), cause="too many judgments failed")
            return HTTPStatus.SERVICE_UNAVAILABLE.value, body
    # The message of an arbitrary exception can quote a prompt, so only its type and its frames are logged.
    error_name = type(error).__name__
    logger.error("A request raised %s:\n%s", error_name, "".join(traceback.format_tb(error.__traceback__)))
    body = ErrorResponse(
        detail=f"The request raised {error_name}. The server's log has the traceback.",
        cause=f"it raised {error_name}",
    )
    return HTTPStatus.INTERNAL_SERVER_ERROR.value, body
