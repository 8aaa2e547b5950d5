"""The grammar, in llguidance's Lark, that holds a model to calls of given tools in its own format."""

import json
import re
from collections.abc import Sequence

from specjax.server.formats import ToolFormat
from specjax.server.schemas import Function
from specjax.server.tokens import Vocabulary

# The spacing that templates use. Left free, a weak model can write space until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BLANK = r"/\n\n?/?"  # as follows reasoning


def tool_grammar(
    form: ToolFormat, functions: Sequence[Function], vocabulary: Vocabulary, *, forced: bool, several: bool
) -> str:
    """If not `forced`, the reply is free text that may lead to calls."""

    def literal(text: str) -> str:
        pieces = filter(None, re.split(f"({'|'.join(map(re.escape, form.markers))})", text))
        tokens = ((piece, piece in form.markers and vocabulary.added(piece)) for piece in pieces)
        return " ".join(
            f"<[{added[0]}]>" if added else json.dumps(piece, ensure_ascii=False) for piece, added in tokens
        )

    # The marker that opens the first call stands apart, because free text must end at it.
    marker = form.opens[0]
    before, after = form.head.split("%s")
    opening = (form.first + before).removeprefix(marker)
    more = f"({literal(form.between + before)} call)*" if several else ""
    rules = [
        f"calls: {literal(opening)} call {more} {literal(form.last)}",
        "call: "
        + " | ".join(f"{literal(f.name + after)} json_{i} {literal(form.tail)}" for i, f in enumerate(functions)),
        *(f"json_{i}: %json {_schema(function, forced)}" for i, function in enumerate(functions)),
    ]
    if forced:
        return "\n".join([f"start: {_BLANK} {'' if form.bare else literal(marker)} calls", *rules])
    lead = f"lead: TEXT? {literal(marker)}" if vocabulary.added(marker) else f"lead[lazy]: TEXT {literal(marker)}"
    if form.bare:
        return "\n".join([f"start: TEXT? | (lead | {_BLANK}) calls", lead, r"TEXT: /\s*[^\s{](?s:.*)/", *rules])
    return "\n".join(["start: TEXT | lead calls", lead, "TEXT: /(?s:.*)/", *rules])


def _schema(function: Function, forced: bool) -> str:
    schema = function.parameters or {"additionalProperties": False}
    if not forced and not function.strict:
        schema = {}
    # Only a strict tool is refused for a keyword that cannot be enforced.
    options = _SPACING | {"lenient": not function.strict}
    return json.dumps(schema | {"type": "object", "x-guidance": options}, ensure_ascii=False)
