"""Converts between text and tokens: chat templates, tokenizing, and parsing the answer."""
