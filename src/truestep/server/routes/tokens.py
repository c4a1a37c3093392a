"""The tokenizer, for clients that have none of their own."""

import asyncio

from fastapi import APIRouter, Response

from truestep.errors import InvalidRequestError
from truestep.server.bodies import Body, Ids, JsonRoute
from truestep.server.context import Context
from truestep.server.fields import PromptFields
from truestep.server.replies import Json, JsonReply, Lazy

router = APIRouter(route_class=JsonRoute)


class TokenizeBody(PromptFields):
    model: str | None = None
    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Ids


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, context: Context) -> Response:
    """The ids of a text or a conversation, which may be longer than the context."""
    context.adapter(body.model)
    ids = (await body.make_prompt(context, any_length=True)).ids
    reply: Json = {"tokens": ids, "count": len(ids), "max_model_len": context.engine.max_model_len}
    if body.return_token_strs:
        reply["token_strs"] = Lazy(map(context.tokenizer.token_text, ids))
    return JsonReply(reply)


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, context: Context) -> Response:
    """The text of token ids, special tokens included."""
    context.adapter(body.model)
    size = context.engine.vocab_size

    def decode() -> str:
        for token in body.tokens:
            if not 0 <= token < size:
                raise InvalidRequestError(f"token id {token} is outside the vocabulary of {size}", "tokens")
        return context.tokenizer.decode(body.tokens)

    return JsonReply({"prompt": await asyncio.to_thread(decode)})


@router.get("/tokenizer_info")
async def tokenizer_info(context: Context) -> Response:
    """The special tokens and the chat template."""
    tokenizer = context.tokenizer
    return JsonReply(
        {
            "eos_token": tokenizer.eos_token,
            "bos_token": tokenizer.bos_token,
            "pad_token": tokenizer.pad_token,
            "chat_template": tokenizer.chat_template,
        }
    )
