"""`/score`: a teacher's scores for one response to a question about several views of a scene."""

from collections.abc import Mapping
from typing import Annotated

from fastapi import APIRouter, Response

from truestep.errors import InvalidRequestError
from truestep.server.bodies import Body, Ids, JsonRoute, must_be
from truestep.server.context import Context
from truestep.server.errors import spelled_as
from truestep.server.logprobs import floored
from truestep.server.replies import JsonReply
from truestep.server.settings import ServerSettings

router = APIRouter(route_class=JsonRoute)


class ViewsBody(Body):
    question: str
    image_paths: Annotated[dict[str, str], must_be("an object from view names to paths")]
    response_ids: Ids


@router.post("/score")
async def score_views(body: ViewsBody, context: Context) -> Response:
    """Score each token of a response, given the views and then the question as one user message."""
    response = body.response_ids
    if not response:
        raise InvalidRequestError("response_ids is empty")
    views = choose_views(body.image_paths, context.settings)
    parts = [{"type": "image", "path": body.image_paths[name]} for name in views]
    content = [*parts, {"type": "text", "text": body.question}]
    prompt = await context.chat_prompt([{"role": "user", "content": content}])
    if (total := len(prompt.ids) + len(response)) > (limit := context.engine.max_model_len):
        raise InvalidRequestError(
            f"the prompt has {len(prompt.ids)} tokens and the response {len(response)}, {total} in all, "
            f"but the maximum context length is {limit}"
        )
    with spelled_as(responses="response_ids"):
        requests = context.engine.scoring_requests(prompt, [response])
    [completion] = await context.complete(requests)
    assert completion.prompt_scores is not None
    return JsonReply(
        {
            "token_logps": floored(completion.prompt_scores.token_logprobs).tolist(),
            "prompt_tokens": len(prompt.ids),
            "response_tokens": len(response),
        }
    )


def choose_views(given: Mapping[str, str], settings: ServerSettings) -> list[str]:
    """The names of the views that go into the prompt, in order. Only `--num-views` leaves any out."""
    order, count = settings.view_names, settings.num_views
    chosen = (order or list(given))[:count]
    if missing := [name for name in chosen if name not in given]:
        raise InvalidRequestError(
            f"too few views: image_paths lacks {missing}, and --view-order asks for {chosen}"
        )
    if len(chosen) < (count or 1):
        needed = f"--num-views is {count}" if count else "at least one is needed"
        raise InvalidRequestError(f"too few views: image_paths has {len(given)}, but {needed}")
    if count is None and len(given) > len(chosen):
        strays = [name for name in given if name not in chosen]
        raise InvalidRequestError(f"image_paths has views that --view-order does not name: {strays!r:.200}")
    return chosen
