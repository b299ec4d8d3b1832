"""Reads tool calls out of an answer as it is written, and constrains them.

What the model writes, and what the client gets:

- A call of an unknown tool: the call, so that the agent can tell the model.
- A tag or a sketch of a call in a sentence: text. Later calls still count.
- A call in reasoning, in a fenced block or in backticks: reasoning or text. But if the turn ends
  with it, unclosed, it is a call.
- Elements with a wrapper, a closing tag, the DSML token or `string` missing or misspelt: the call,
  even inside a sentence. A call without its wrapper must have a closing tag.
- JSON inside an element for a call, or all arguments inside one named `arguments`, `input` or
  `parameters` that the tool lacks: the call, with those arguments.
- JSON in doubled braces or inside `function`, or with its arguments beside the name or under
  another key: the call, with those arguments.
- DeepSeek-V3's, V3.1's or Kimi's call without a token around its block, its closing token or its
  fence: the call.
- Stray text between a call's parameters: the call, without that text.
- A tag inside a value: the end of the value, unless what follows shows that the value quotes it.
  DSML's tags for a parameter always end it, and so does any that ends a line, if they have the DSML
  token.
- JSON with a raw line break, a stray backslash, half a surrogate pair, a trailing comma, or
  Python's quotes and constants; JSON in a fence after the call's tag; arguments in a string, or
  before the name: the call, mended.
- Arguments beyond repair, or nested deeper than 60 levels: the call with its broken arguments, if
  it has begun to stream or is the only call and ends the answer. Otherwise text.
- JSON that breaks before its `name`; a Hermes call without `<tool_call>`; Qwen3-Coder's tags with
  `name=`: text.
- A call that the token limit or a stop string cuts off: the arguments so far, never closed, and a
  finish reason other than `tool_calls`.

A call in JSON begins to stream after 48 characters of arguments, so that a false start can stay
text. A call in elements begins at its first parameter. One that lacks its wrapper, or stands in
reasoning or code, is sent whole.

When the token limit cuts a call off, Chat and Responses give the arguments so far, and Messages the
values that had ended. For JSON beyond repair, Messages gives an `input` in which each key is null
and `INVALID_JSON` holds the text. So the tool reports an error, and the run goes on.
"""
