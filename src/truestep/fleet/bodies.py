"""Reading the body of a request to the gateway."""

from pydantic_core import from_json
from starlette.requests import Request

from truestep.errors import InvalidRequestError
from truestep.fleet.cards import Json


async def json_body(request: Request) -> Json:
    """An empty body is an empty object."""
    if not (data := await request.body()):
        return {}
    try:
        body = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    # Any web page may post the other types to a gateway on its reader's machine.
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if not isinstance(body, dict) or not (kind == "application/json" or kind.endswith("+json")):
        raise InvalidRequestError("the body must be a JSON object, sent with Content-Type: application/json")
    return body
