"""Turns prompts and conversations into ids."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from specjax.errors import RequestError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast as Tokenizer


def encode(tokenizer: "Tokenizer", text: str, special_tokens: bool = True, limit: int | None = None) -> list[int]:
    """Given a `limit` of tokens, a text far beyond it is refused after only its beginning has been tokenised."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the prompt is not valid Unicode: {error}") from error
    size = len(text) if limit is None else 8 * limit + 4096
    while size < len(text):
        if len(tokenizer.encode(text[:size], verbose=False)) > (limit or 0) + 64:  # the cut may split a token
            raise RequestError(f"the prompt exceeds the limit of {limit} tokens")
        size *= 2
    return tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False)


def encode_chat(
    tokenizer: "Tokenizer", messages: Sequence[Mapping[str, Any]], limit: int | None = None, /, **template_options: Any
) -> list[int]:
    if not tokenizer.chat_template:
        raise RequestError("the model has no chat template: set chat_template, or send a plain prompt")
    options = {"add_generation_prompt": True, **template_options}
    try:
        text = tokenizer.apply_chat_template([dict(message) for message in messages], tokenize=False, **options)
    except Exception as error:  # a template may raise anything, and does so to reject a conversation
        raise RequestError(f"the chat template failed: {error}") from error
    return encode(tokenizer, str(text), special_tokens=False, limit=limit)  # the template has written them
