"""Grammars for structured output and forced tool calls."""

import functools
import subprocess
import sys

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from router.errors import invalid
from router.text import grammar_trial, lark
from router.text.conversation import Constraint
from router.text.json_schema import enforceable, regex_parts
from router.text.lark import Rules
from router.text.reasoning import END_THINK, THINK

MAX_GRAMMAR_BYTES = 256 << 10


def text_rule(rules: Rules, constraint: Constraint) -> str:
    match constraint.kind:
        case "json_object":
            return rules.json({"type": "object"})
        case "json":
            return rules.json(enforceable(constraint.value))
        case "choice":
            return rules.one_of(map(lark.quoted, constraint.value))
        case "regex":
            return lark.regex(_without_anchors(constraint.value))
        case "grammar":
            try:
                return rules.rule(f"%lark {{\n{any_to_lark(constraint.value)}\n}}")
            except Exception as error:  # The library raises nothing narrower.
                raise invalid(
                    constraint.field, f"is neither Lark nor GBNF: {error}"[:300]
                ) from None


def _without_anchors(pattern: str) -> str:
    """The whole answer has to match in any case."""
    return "".join(part for part in regex_parts(pattern) if part not in ("^", "$"))


def reasoning_rule(rules: Rules, inside: bool) -> str:
    """Let the model reason freely before its answer."""
    thought = f"{rules.text_before(END_THINK)} {lark.LINE_BREAKS}"
    return thought if inside else f"({rules.literal(THINK)} {thought})?"


def build_grammar(source: str, field: str, tenant_salt: str) -> str:
    """Build and validate a grammar. This can take seconds, so call it off the event loop."""
    if len(source) > MAX_GRAMMAR_BYTES:
        raise invalid(field, f"the schema is over the limit of {MAX_GRAMMAR_BYTES} bytes")
    # The trial's verdict is cached by the grammar's text. The salt goes in as a Lark comment, so
    # that one tenant cannot time that cache to learn of another's schemas and tools.
    grammar = LLMatcher.grammar_from_lark(f"{source}// {tenant_salt}\n" if tenant_salt else source)
    if problem := _problem_with(grammar):
        raise invalid(field, f"the schema cannot be enforced: {problem}")
    return grammar


@functools.lru_cache(maxsize=256)
def _problem_with(grammar: str) -> str:
    command = [sys.executable, grammar_trial.__file__]
    trial = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=60)
    if trial.returncode < 0:
        return "it is too complex to compile"
    if trial.returncode:
        raise RuntimeError(f"the grammar's trial failed: {trial.stderr.decode()}")
    return trial.stdout.decode().partition("\n")[0][:300]
