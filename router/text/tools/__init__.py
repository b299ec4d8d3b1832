"""Reads tool calls out of an answer as it is written, and constrains them."""
