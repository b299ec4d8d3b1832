"""Completions and chat, through the official client."""

import json
import socket

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.router.simulated import EOS, HELLO, MODEL, wait_until

WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def streamed_text(chunks, index=0):
    return "".join(c.text for chunk in chunks for c in chunk.choices if c.index == index)


def test_completion(cluster, router):
    reply = Completion.model_validate(router.complete("Hi").to_dict())
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("Hello, world!", "stop")
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (2, 14, 16)
    (request,) = cluster.generates
    assert request.prompt == cluster.encode("Hi")
    assert request.prefill == cluster.role("prefill")[0].id
    assert request.sampling.stop_token_ids == (EOS,)


def test_chat_is_the_same_streamed_and_not(cluster, router):
    plain = ChatCompletion.model_validate(router.chat().to_dict())
    chunks = [ChatCompletionChunk.model_validate(c.to_dict()) for c in router.chat(**WITH_USAGE)]
    *steps, last = chunks
    text = "".join(chunk.choices[0].delta.content or "" for chunk in steps)
    assert text == plain.choices[0].message.content == "Hello, world!"
    assert [c.choices[0].delta.role for c in steps] == ["assistant"] + [None] * 13
    assert [c.choices[0].finish_reason for c in steps] == [None] * 13 + ["stop"]
    assert last.choices == []
    assert last.usage.completion_tokens == plain.usage.completion_tokens == 14
    assert len({chunk.id for chunk in chunks}) == 1
    prompt = cluster.tokenizer.decode(cluster.generates[0].prompt)
    assert prompt == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"


def test_text_parts_and_the_developer_role(cluster, router):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    router.chat(
        [{"role": "developer", "content": parts}],
        extra_body={"chat_template_kwargs": {"opening": "Sure"}},
    )
    prompt = cluster.tokenizer.decode(cluster.generates[0].prompt)
    assert prompt == "<|im_start|>system\na\nb<|im_end|>\n<|im_start|>assistant\nSure"


def test_lengths(cluster, router):
    cluster.say("x" * 100)
    assert router.complete().choices[0].text == "x" * 16
    assert router.complete(max_tokens=1).choices[0].finish_reason == "length"
    assert router.complete("y" * 4090).choices[0].text == "x" * 6
    assert router.chat(max_tokens=9, max_completion_tokens=3).choices[0].message.content == "xxx"
    router.chat()
    request = cluster.generates[-1]
    assert len(request.prompt) + request.sampling.max_tokens == 4096


def test_ignore_eos_and_special_tokens(cluster, router):
    cluster.say("a")
    reply = router.complete(max_tokens=3, extra_body={"ignore_eos": True})
    assert (reply.choices[0].text, reply.usage.completion_tokens) == ("a", 3)
    shown = {"ignore_eos": True, "skip_special_tokens": False}
    assert router.complete(max_tokens=2, extra_body=shown).choices[0].text == "a<|im_end|>"


def test_ids_that_pad_the_vocabulary_have_no_text(cluster, router):
    cluster.script = lambda request, choice: [cluster.tokenizer.size + 1, *cluster.encode("a")]
    assert router.complete().choices[0].text == "a"


def test_sampling_fields_reach_the_worker(cluster, router):
    standard = {"temperature": 0.5, "top_p": 0.9, "seed": -7, "presence_penalty": 1.0}
    standard |= {"frequency_penalty": -1.0, "max_tokens": 20}
    extra = {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.2, "min_tokens": 3}
    router.complete(
        logit_bias={"17": -100},
        extra_body=extra | {"stop_token_ids": [9], "cache_salt": "tenant"},
        **standard,
    )
    (request,) = cluster.generates
    expected = standard | extra | {"logit_bias": {17: -100}, "stop_token_ids": (EOS, 9)}
    assert {name: getattr(request.sampling, name) for name in expected} == expected
    assert request.cache_salt == "tenant"


def test_null_means_the_default_of_the_generation_config(cluster, router):
    cluster.sampling_defaults = {"temperature": 0.6, "top_k": 20.0}
    router.settle()
    nulls = dict.fromkeys(["temperature", "top_p", "n", "stop", "stream", "seed", "suffix"])
    router.complete(**nulls)
    router.complete(temperature=0, extra_body={"top_k": -1})
    first, second = (request.sampling for request in cluster.generates)
    assert (first.temperature, first.top_k, first.top_p) == (0.6, 20, 1.0)
    assert (second.temperature, second.top_k) == (0, 0)
    assert first.seed != second.seed


def test_values_that_ask_for_nothing_are_accepted(cluster, router):
    idle = {"use_beam_search": False, "length_penalty": 1.0, "priority": 0, "logprobs": False}
    choice = router.complete(suffix="", max_tokens=5.0, extra_body=idle).choices[0]
    assert (choice.text, choice.logprobs) == ("Hello", None)
    assert router.complete(logprobs=0).choices[0].logprobs.tokens
    idle |= {"echo": False, "best_of": 1, "separate_reasoning": True}
    reply = router.chat(modalities=["text"], prompt_cache_retention="24h", extra_body=idle)
    assert reply.choices[0].message.content == "Hello, world!"


def test_return_token_ids(cluster, router):
    cluster.say("ab")
    ids, answer = {"return_token_ids": True}, [*cluster.encode("ab"), EOS]
    choice = router.complete([7, 8], extra_body=ids).choices[0]
    assert (choice.prompt_token_ids, choice.token_ids) == ([7, 8], answer)
    steps = [chunk.choices[0] for chunk in router.complete([7, 8], stream=True, extra_body=ids)]
    assert [step.token_ids for step in steps] == [[token_id] for token_id in answer]
    assert steps[0].prompt_token_ids == [7, 8]
    reply = router.chat(extra_body=ids)
    assert reply.prompt_token_ids == cluster.generates[-1].prompt
    assert reply.choices[0].token_ids == answer
    chunks = [chunk.to_dict() for chunk in router.chat(stream=True, extra_body=ids)]
    assert [c.get("prompt_token_ids") for c in chunks] == [reply.prompt_token_ids, None, None]


@pytest.mark.parametrize("tokens_per_step", [1, 3, 100])
def test_a_stop_string_ends_the_text_and_the_count(cluster, router, tokens_per_step):
    cluster.say("one EN two END three")
    cluster.tokens_per_step = tokens_per_step
    options = {"stop": ["END", "never"], "max_tokens": 50, "logprobs": 0}
    reply = router.complete(**options)
    choice = reply.choices[0]
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("one EN two ", "stop", "END")
    assert reply.usage.completion_tokens == len(choice.logprobs.tokens) == len("one EN two END")
    chunks = list(router.complete(**options, **WITH_USAGE))
    assert (streamed_text(chunks), chunks[-1].usage) == (choice.text, reply.usage)
    kept = router.complete(**options, extra_body={"include_stop_str_in_output": True})
    assert kept.choices[0].text == "one EN two END"


def test_a_stop_string_cancels_only_its_choice(cluster, router):
    cluster.say("a.bcdefgh", "abcdefgh.")
    cluster.hold_after = 4
    chunks = router.complete(n=2, stop=".", stream=True)
    (cancel,) = wait_until(lambda: cluster.role("decode")[0].cancels)
    assert cancel.choice == 0
    cluster.hold_after = None
    chunks = list(chunks)
    assert [streamed_text(chunks, i) for i in range(2)] == ["a", "abcdefgh"]


def test_stop_token_ids_and_min_tokens(cluster, router):
    cluster.say("a.b.c")
    (dot,) = cluster.encode(".")
    choice = router.complete(extra_body={"stop_token_ids": [dot]}).choices[0]
    assert (choice.text, choice.stop_reason) == ("a", dot)
    assert router.complete(stop=".", extra_body={"min_tokens": 2}).choices[0].text == "a.b"


def test_characters_and_the_end_marker_survive_a_byte_at_a_time(cluster, router):
    text = "渡し船 🛳️\n\ndata: [DONE]\n\né"
    cluster.say(text)
    assert streamed_text(router.complete(stream=True, max_tokens=100)) == text


@pytest.mark.parametrize("prompts", [["a", "bb"], [[7], [8, 9]]])
def test_each_prompt_is_prefilled_once_for_its_choices(cluster, router, prompts):
    cluster.script = lambda request, choice: cluster.encode(f"{len(request.prompt)}/{choice}")
    expected = ["1/0", "1/1", "1/2", "2/0", "2/1", "2/2"]
    reply = router.complete(prompts, n=3)
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate(expected))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 24)
    assert [request.choices for request in cluster.generates] == [(0, 1, 2)] * 2
    chunks = list(router.complete(prompts, n=3, stream=True))
    assert [streamed_text(chunks, i) for i in range(6)] == expected


def test_echo_with_logprobs(cluster, router):
    cluster.say("cd")
    options = {"prompt": "aéb", "echo": True, "logprobs": 2, "max_tokens": 2}
    choice = router.complete(**options).choices[0]
    scores = choice.logprobs
    assert choice.text == "aébcd"
    assert scores.tokens == ["a", "bytes:\\xc3", "bytes:\\xa9", "b", "c", "d"]
    assert scores.text_offset == [0, 1, 2, 2, 3, 4]
    assert scores.token_logprobs == [None, *(-t / 1024 for t in cluster.encode("ébcd"))]
    assert scores.top_logprobs[0] is None
    assert scores.top_logprobs[-1] == {"D": -1.0, "E": -2.0, "d": scores.token_logprobs[-1]}
    steps = [chunk.choices[0].logprobs for chunk in router.complete(**options, stream=True)]
    for name, values in scores.to_dict().items():
        assert [value for step in steps for value in getattr(step, name)] == values


def test_echo_without_an_answer(cluster, router):
    reply = router.complete(cluster.encode("x" * 4096), echo=True, logprobs=0, max_tokens=0)
    choice = reply.choices[0]
    assert (choice.text, choice.finish_reason) == ("x" * 4096, "length")
    assert (len(choice.logprobs.tokens), reply.usage.completion_tokens) == (4096, 0)


def test_chat_logprobs(cluster, router):
    cluster.say("é!")
    reply = ChatCompletion.model_validate(router.chat(logprobs=True, top_logprobs=2).to_dict())
    content = reply.choices[0].logprobs.content
    assert bytes(byte for entry in content for byte in entry.bytes).decode() == "é!<|im_end|>"
    assert [(top.token, top.logprob) for top in content[0].top_logprobs] == [("D", -1), ("E", -2)]
    chunks = router.chat(logprobs=True, top_logprobs=2, stream=True)
    streamed = [entry.to_dict() for c in chunks for entry in c.choices[0].logprobs.content]
    assert streamed == [entry.to_dict() for entry in content]


def test_logprobs_need_no_max_tokens_however_long_the_context(simulate):
    cluster, router = simulate(max_model_len=1 << 20)
    reply = router.chat(logprobs=True, top_logprobs=7, n=2)
    assert reply.choices[0].message.content == "Hello, world!"
    assert cluster.generates[0].sampling.max_tokens == 1 << 18


def test_running_usage(router):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = router.complete(stream=True, stream_options=options, max_tokens=3)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 3]


def test_metrics_equal_the_sum_over_replies(router):
    usages = [router.complete("x" * 40, n=n, stop=",").usage for n in (1, 2)]
    usages.append(list(router.complete("x" * 40, **WITH_USAGE))[-1].usage)
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 32, 32]
    wait_until(lambda: router.metric("requests_total", route="/v1/completions", status="200") == 3)
    assert router.metric("prompt_tokens_total") == sum(usage.prompt_tokens for usage in usages)
    assert router.metric("generation_tokens_total") == sum(u.completion_tokens for u in usages)
    assert router.metric("cached_tokens_total") == 64
    assert router.metric("time_to_first_token_seconds_count") == 3


def test_a_stream_over_http_1_0_is_not_chunked(router):
    body = json.dumps({"prompt": "a", "stream": True})
    with socket.create_connection(("127.0.0.1", router.port), timeout=60) as connection:
        head = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        events = connection.makefile("rb").read().partition(b"\r\n\r\n")[2].split(b"\n\n")
    assert all(event.startswith(b"data: {") for event in events[:-2])
    assert (len(events), events[-2:]) == (16, [b"data: [DONE]", b""])


def test_models_and_probes(cluster, router):
    (card,) = router.client.models.list()
    assert (card.id, card.max_model_len) == (MODEL, 4096)
    assert router.client.models.retrieve(MODEL) == card
    assert router.request("/health").status == router.request("/ready").status == 200
    workers = router.request("/v1/cluster").json["workers"]
    assert [worker["id"] for worker in workers] == list(cluster.workers)
    assert workers[0]["pages"] == {"total": 0, "free": 0, "cached": 0, "held": 0}


def test_tokenize_and_detokenize(cluster, router):
    reply = router.request("/tokenize", {"prompt": "é a", "return_token_strs": True}).json
    assert (reply["count"], reply["max_model_len"]) == (4, 4096)
    assert reply["token_strs"] == ["Ã", "©", "Ġ", "a"]
    assert router.request("/detokenize", {"tokens": reply["tokens"]}).json == {"prompt": "é a"}
    router.chat()
    tokens = router.request("/tokenize", {"messages": HELLO}).json["tokens"]
    assert tokens == cluster.generates[0].prompt
