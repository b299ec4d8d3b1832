"""Fields that no body declares, and that cannot change an answer. Any other is refused."""

from typing import Any

from router.text.conversation import JsonObject

_IGNORED = {
    # These say who is asking, for bills and logs.
    *("billing_policy", "client_metadata", "fallback_credit_token", "litellm_metadata"),
    *("request_id", "rid", "session_id", "user_id", "user_profile_id", "workspace_id"),
    # These steer other servers' caches and storage. Here every prefix is cached.
    *("cache_control", "cache_prompt", "keep_alive", "prompt_cache_options", "promptCacheKey"),
    "storage_routing",
    # These choose among a provider's servers, or trade speed for cost.
    *("access_programs", "anthropic_beta", "anthropic_version", "betas", "fallbacks"),
    *("guided_decoding_backend", "inference_geo", "prediction", "provider"),
    *("server_timeout_minutes", "speed"),
    # These are about how a reply is delivered, and what else it reports. When `safeguards` gets
    # no results, Claude Code makes its own checks.
    *("diagnostics", "safeguards", "stream_interval", "tool_stream", "usage"),
    # These are about images and hosted tools, which are refused where they appear.
    *("max_tool_calls", "media_io_kwargs", "mm_processor_kwargs"),
}
# Clients of OpenAI, vLLM and SGLang spell out these defaults, even for fields that we lack.
_SAME_AS_NULL: dict[str, Any] = {
    "background": False,
    "bad_words": [],
    "best_of": 1,
    "context_management": [],
    "disable_additional_properties": False,
    "documents": [],
    "early_stopping": False,
    "echo": False,
    "function_call": "none",
    "functions": [],
    "include_reasoning": True,
    "length_penalty": 1,
    "logprobs": False,
    "modalities": ["text"],
    "mode": "standard",
    "no_stop_trim": False,
    "resumption": {"type": "disabled"},
    "return_hidden_states": False,
    "return_prompt_text": False,
    "return_token_offsets": False,
    "return_tokens_as_token_ids": False,
    "safe_prompt": False,
    "separate_reasoning": True,
    "spaces_between_special_tokens": True,
    "stream_reasoning": True,
    "suffix": "",
    "use_beam_search": False,
    "vllm_xargs": {},
}
# These hold further options, to which the same rules apply. They hold none of the user's data.
_GROUPS = {
    *("output_config", "reasoning", "response_format", "stream_options", "structured_outputs"),
    *("text", "tool_choice"),
}


def meaningful_fields(fields: JsonObject) -> JsonObject:
    """Drop the fields that are ignored or mean null, and turn whole floats into integers."""
    kept = {}
    for name, value in fields.items():
        if isinstance(value, float) and value.is_integer() and abs(value) <= 1 << 53:
            value = int(value)  # JSON does not tell 5.0 from 5.
        usual = _SAME_AS_NULL.get(name)
        # 0 equals False, but `logprobs: 0` asks for logprobs.
        if name in _IGNORED or value is None or (type(value), value) == (type(usual), usual):
            continue
        is_group = name in _GROUPS and isinstance(value, dict)
        kept[name] = meaningful_fields(value) if is_group else value
    return kept
