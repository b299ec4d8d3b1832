"""Makes an object of a call's arguments that end too soon, since a tool_use block needs one."""

import re

from router.text.conversation import JsonObject
from router.text.tools.json_text import INVALID, from_json, to_json

# Anthropic's documentation suggests this key for showing a model its broken arguments.
BROKEN = "INVALID_JSON"
_TOKEN = re.compile(r'"(?:[^"\\]+|\\.)*"?|[][{}:,]|[^][{}:,"\s]+', re.S)
_CLOSERS = {"{": "}", "[": "]"}
# One of these completes any beginning of JSON, but for its brackets.
_FILLERS = ("", '"', "null", ": null", '": null', f'"{BROKEN}": null')


def finished_part(start: str) -> JsonObject:
    """Return the values that had ended when a call was cut off, as Anthropic's SDK reads them."""
    closers = _closers(start)
    # At most a comma, a key, a colon and half a value come after the last of them.
    ends = [token.end() for token in _TOKEN.finditer(start)][-5:]
    values = (from_json(start[:end] + closers) for end in reversed(ends))
    return next((value for value in values if isinstance(value, dict)), {})


def voiding_ending(start: str, rest: str) -> str:
    """Return an ending for the `start` of arguments, which the model broke by writing `rest`.

    Anthropic's SDK raises on broken JSON, and merely closing it would have the client run half a
    call. So each key comes again with null, which replaces its value, and the tool refuses it.
    """
    if not start:
        return to_json({BROKEN: rest})
    closers = _closers(start)
    filled = ((filler, from_json(start + filler + closers)) for filler in _FILLERS)
    filler, members = next(pair for pair in filled if pair[1] is not INVALID)
    voided = dict.fromkeys(members) | {BROKEN: start + rest}
    return filler + closers[:-1] + (", " if members else "") + to_json(voided)[1:]


def _closers(start: str) -> str:
    closers = []
    for token in _TOKEN.findall(start):
        if token in _CLOSERS:
            closers.append(_CLOSERS[token])
        elif token in _CLOSERS.values():
            closers.pop()
    return "".join(reversed(closers))
