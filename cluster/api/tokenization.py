"""The /tokenize and /detokenize endpoints."""

from typing import Any

from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.conversation import chat_dialogue, render
from seriatim.cluster.api.inputs.fields import Items, ModelRequest, TokenId
from seriatim.cluster.api.inputs.messages import UNSUPPORTED_IN_PROMPTS, Conversation
from seriatim.cluster.api.inputs.served_model import ServedModel


class TokenizeTextRequest(ModelRequest):
    """A /tokenize body with a prompt."""

    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatRequest(Conversation):
    """A /tokenize body with messages."""

    unsupported = UNSUPPORTED_IN_PROMPTS

    prompt: None = None
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    """The body of /detokenize."""

    tokens: Items[TokenId]


def tokenize(
    model: ServedModel, request: TokenizeTextRequest | TokenizeChatRequest, context: RequestContext
) -> dict[str, Any]:
    if isinstance(request, TokenizeTextRequest):
        ids = model.tokenizer.encode(model.bounded("prompt", request.prompt), request.add_special_tokens)
    else:
        ids = render(model, chat_dialogue(request), context)[0].ids
    spellings = [model.tokenizer.spelling(token) for token in ids] if request.return_token_strs else None
    return {"count": len(ids), "max_model_len": model.max_model_len, "tokens": ids, "token_strs": spellings}


def detokenize(model: ServedModel, request: DetokenizeRequest, context: RequestContext) -> dict[str, Any]:
    model.check_ids("tokens", request.tokens)
    return {"prompt": model.vocabulary.decode(request.tokens)[0]}
