"""The router checks requests too, but nothing that a peer sends may crash a worker."""

import numpy as np

from protocol.requests import TOKEN_BYTES, Generate
from protocol.status import ModelInfo
from protocol.wire import MAX_FRAME_BYTES

# Prompt logprobs travel in one frame. These bound their encoded size.
POSITION_BYTES = 56
ALTERNATIVE_BYTES = 14
MAX_PROMPT_LOGPROB_BYTES = MAX_FRAME_BYTES * 7 // 12  # This holds 699,050 positions.
# Labels such as the trace id are repeated in grants and failures, which must fit in a frame.
MAX_LABEL_CHARACTERS = 4096


def validate_request(request: Generate, model: ModelInfo) -> str | None:
    """Return why this worker cannot serve the request, or None if it can."""
    sampling, length = request.sampling, request.prompt_length
    if len(request.prompt) % TOKEN_BYTES:
        return f"the prompt's {len(request.prompt)} bytes are no whole number of token ids"
    if not length:
        return "the prompt is empty"
    for label in ("cache_salt", "trace_id", "prefill"):
        if len(getattr(request, label) or "") > MAX_LABEL_CHARACTERS:
            return f"{label} is over the limit of {MAX_LABEL_CHARACTERS} characters"
    if request.held_prefix and len(request.held_prefix.holder) > MAX_LABEL_CHARACTERS:
        return f"the holder's id is over the limit of {MAX_LABEL_CHARACTERS} characters"
    if length + sampling.max_tokens > model.max_model_len:
        return (
            f"{length} prompt tokens and max_tokens {sampling.max_tokens} are over "
            f"this worker's limit of {model.max_model_len} tokens"
        )
    answers = [request.emitted_by(choice) for choice in request.choices]
    shared = request.emitted and len(answers) > 1 and not request.emitted_by_choice
    if shared or any(len(answer) >= sampling.max_tokens for answer in answers if answer):
        return "only one unfinished choice can be continued from each answer"
    named = sampling.stop_token_ids, sampling.logit_bias, sampling.allowed_token_ids
    token_lists = ([np.frombuffer(request.prompt, np.uint32).max()], *answers, *named)
    if (highest := max(max(ids, default=0) for ids in token_lists)) >= model.vocab_size:
        return f"token id {highest} is outside the vocabulary of {model.vocab_size}"
    if sampling.allowed_token_ids and sampling.grammar:
        return "allowed_token_ids and a grammar together might allow no token"
    top = sampling.prompt_logprobs
    if (
        top is not None
        and length * (POSITION_BYTES + top * ALTERNATIVE_BYTES) > MAX_PROMPT_LOGPROB_BYTES
    ):
        return f"{length} prompt tokens are too many for logprobs with {top} alternatives"
    return None
