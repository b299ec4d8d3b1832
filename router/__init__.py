"""Internal: the OpenAI HTTP API, tokenizing, admission and placement."""
