"""Reads the formats in which a call's arguments are JSON: Hermes's, Llama's and Mistral's."""

import re
from typing import Any

from router.text.conversation import JsonObject
from router.text.tools.json_text import INVALID, JsonReader, from_json, to_json
from router.text.tools.scanner import END, Markers, Parse, Scanner
from router.text.tools.values import Parameters
from router.text.tools.writer import CallWriter

# A wrong name is passed on, but a placeholder such as $NAME or <name> makes no call.
TOOL_NAME = re.compile(r'[\w.:/-][^\n"<>{}]{0,127}')
ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"
# A call is held until its arguments are this long, so that a false start or a sketch stays text.
HELD_CHARACTERS = 48
QUOTES = "\"'"  # Models also write Python's.
FENCE = "```"

_NAME = re.compile(r"[\w.:/-]{0,128}")
_ARGS, _CALL_ID, _BRACKET = Markers(ARGS), Markers(CALL_ID), Markers("[")
_ARGUMENT_KEYS = ("arguments", "parameters")
_USUAL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)
_NEXT_CALL = '{"name"'
_OPENS_FENCE = Markers(FENCE)


class JsonCalls:
    """Reads `{"name": ..., "arguments": {...}}`, alone or in a list, and `name[ARGS]{...}`."""

    def __init__(self, opener: str, closer: str = "") -> None:
        self._opener, self._closer = Markers(opener), closer
        tags = [opener, closer] if closer else [opener]
        # A string may quote a tag. Valid JSON cannot have one beside a line break, or before a key.
        markup = [edged for tag in tags for edged in (f"\n{tag}", f"{tag}\n", tag + END)]
        starts = (opener + rest for rest in ("\n", _NEXT_CALL, f"[{_NEXT_CALL}", f" [{_NEXT_CALL}"))
        markup += (before + start for start in starts for before in ("", closer))
        self._json = JsonReader(*markup, quotes=QUOTES)
        self._after_fault = Markers(*tags, END, *([] if closer else [_NEXT_CALL]))
        self._trailers = Markers(*"}],;", *tags[1:])
        self._fenced_trailers = Markers(*self._trailers.strings, FENCE)
        self._after_unclosed = Markers(opener, "{", END)

    def read(self, scanner: Scanner, calls: CallWriter) -> Parse[bool]:
        tagged, listed = False, calls.follows_call
        while (yield from scanner.take_marker(self._opener)):
            tagged = True
            yield from scanner.skip_spaces()
        trailers = self._trailers
        if tagged and (yield from scanner.take_marker(_OPENS_FENCE)):
            trailers = self._fenced_trailers
            yield from scanner.take_run(_NAME)  # This is the fenced block's language.
            yield from scanner.skip_spaces()
        if tagged and (name := (yield from scanner.take_run(_NAME))):
            valid = yield from self._after_name(scanner, calls, name)
        else:
            if not (yield from scanner.peek_marker(self._opener)):
                listed |= bool((yield from scanner.take_marker(_BRACKET))) and tagged
            valid = yield from self._object(scanner, calls, tagged)
            if valid is None and listed and not self._closer:  # Later entries may be good.
                calls.mark_broken()
                yield from scanner.until(self._after_fault)
        if valid is None:
            return False
        if not valid:
            return (yield from self._broken(scanner, calls, tagged))
        closed = yield from self._take_trailers(scanner, trailers)
        if closed or calls.streaming or not self._closer:
            return True
        # Models may leave the closer out, but then no sentence goes on.
        return bool((yield from scanner.peek_past_spaces(self._after_unclosed)))

    def _after_name(self, scanner: Scanner, calls: CallWriter, name: str) -> Parse[bool | None]:
        if (yield from scanner.take_marker(_CALL_ID)):
            yield from scanner.take_run(_NAME)
        if (yield from scanner.take_marker(_ARGS)) or name in calls.tools:
            yield from scanner.skip_spaces()
        if (yield from scanner.peek()) != "{":
            return None
        return (yield from self._arguments(scanner, calls, name))

    def _object(self, scanner: Scanner, calls: CallWriter, tagged: bool) -> Parse[bool | None]:
        """Return whether the call's arguments are valid, or None if this is no call."""
        if (yield from scanner.skip_spaces()) != "{":
            return None
        scanner.take(1)
        if tagged and (yield from scanner.skip_spaces()) == "{":  # Qwen2.5's template shows two.
            scanner.take(1)
        name, arguments, others = "", None, {}
        while (key := (yield from self._key(scanner))) is not None:
            if key not in _USUAL_KEYS and not tagged and name not in calls.tools:
                return None
            if key == "function" and not name and (yield from scanner.peek()) == "{":
                scanner.take(1)  # The model has copied the shape of a tool's definition.
                continue
            if key in _ARGUMENT_KEYS and name and (yield from scanner.peek()) == "{":
                if not (yield from self._arguments(scanner, calls, name)):
                    return False
                while (yield from self._key(scanner)) is not None:  # Mistral may add an id.
                    yield from self._json.decode(scanner)
                return True
            if (value := (yield from self._json.decode(scanner))) is INVALID:
                return None
            if key == "name":
                name = value if isinstance(value, str) and TOOL_NAME.fullmatch(value) else ""
                if calls.known_only and not tagged and name not in calls.tools:
                    return None
            elif key in _ARGUMENT_KEYS:
                arguments = _as_object(value)
            elif key not in _USUAL_KEYS:
                others[key] = value
        if arguments is None and (tagged or name in calls.tools):
            arguments = _misplaced_arguments(others, calls.tools.get(name, {}))
        if not name or not isinstance(arguments, dict) or (yield from scanner.skip_spaces()) != "}":
            return None
        self._write_whole(calls, name, arguments)
        return True

    def _write_whole(self, calls: CallWriter, name: str, arguments: JsonObject) -> None:
        calls.start(name, HELD_CHARACTERS)
        calls.write(to_json(arguments))
        calls.complete = True

    def _key(self, scanner: Scanner) -> Parse[str | None]:
        """Take all that comes before the next member's value, or else nothing."""
        mark = scanner.mark()
        if (yield from scanner.skip_spaces()) == ",":
            scanner.take(1)
        if (yield from scanner.skip_spaces()) in QUOTES:
            key = yield from self._json.decode(scanner)
            if isinstance(key, str) and (yield from scanner.skip_spaces()) == ":":
                scanner.take(1)
                yield from scanner.skip_spaces()
                return key
        scanner.rewind(mark)
        return None

    def _arguments(self, scanner: Scanner, calls: CallWriter, name: str) -> Parse[bool]:
        calls.start(name, HELD_CHARACTERS)
        calls.complete = yield from self._json.copy(scanner, calls.write)
        return calls.complete

    def _broken(self, scanner: Scanner, calls: CallWriter, tagged: bool) -> Parse[bool]:
        """Take the rest of a call whose JSON is beyond repair, and return whether to pass it on."""
        calls.mark_broken()
        mark = scanner.mark()
        yield from scanner.until(self._after_fault, calls.write if calls.streaming else None)
        rest = scanner.since(mark).rstrip()
        closed = yield from self._take_trailers(scanner, self._trailers)
        if not calls.streaming:
            # As text, an answer's only call would end the agent's run. An error lets it go on.
            closed = closed if self._closer else rest.endswith(("}", "]"))
            if not (tagged and closed) or calls.sent or calls.quoted:
                return False
            if (yield from scanner.skip_spaces()) != END:
                return False
            calls.write(rest)
        calls.complete = True
        return True

    def _take_trailers(self, scanner: Scanner, trailers: Markers) -> Parse[bool]:
        """Take the markup that follows a call, and return whether the closer was among it."""
        closed = False
        while trailer := (yield from scanner.peek_past_spaces(trailers)):
            if closed and trailer != self._closer:
                break
            yield from scanner.skip_spaces()
            closed = scanner.take(len(trailer)) == self._closer
        return closed


def _misplaced_arguments(members: JsonObject, schema: JsonObject) -> JsonObject:
    """A call without `arguments` has them beside its name, or under another key."""
    match list(members.items()):
        case [(key, dict(inner))] if key not in Parameters(schema).schemas:
            return inner
    return members


def _as_object(arguments: Any) -> Any:
    """Some models put the arguments in a string, as the API does."""
    if arguments in (None, ""):
        return {}
    return from_json(arguments) if isinstance(arguments, str) else arguments
