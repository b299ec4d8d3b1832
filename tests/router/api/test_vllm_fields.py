"""vLLM's own request fields. tests/worker/test_sampling.py checks the workers' part in them."""

import json

import pytest

from tests.router.api.dialects import SCHEMA

CONSTRAINTS = [
    ("json", SCHEMA, '{"port": "Oslo"}', '{"port": 1}'),
    ("json", json.dumps(SCHEMA), '{"port": "Oslo"}', "{}"),
    ("regex", r"\d{2}/\d{2}", "06/10", "6/10"),
    ("choice", ["high", 'l"ow', "渡し🛳"], "渡し🛳", "hig"),
    ("grammar", 'start: "a"+ "b"', "aab", "ba"),
    ("grammar", 'root ::= "a"+ "b"', "aab", "ba"),
]


@pytest.mark.parametrize(("kind", "value", "good", "bad"), CONSTRAINTS)
def test_structured_outputs_and_guided_fields(cluster, router, kind, value, good, bad):
    for fields in {"structured_outputs": {kind: value}}, {f"guided_{kind}": value}:
        for ask in router.chat, router.complete:
            ask(extra_body=fields | {"response_format": {"type": "text"}})
            assert cluster.allows(good) and not cluster.allows(bad)


def test_truncation_keeps_the_end_of_the_prompt_or_its_start(cluster, router):
    for prompt in "abcdef", cluster.encode("abcdef"):
        for count, kept in (2, "ef"), (6, "abcdef"), (99, "abcdef"), (-1, "abcdef"):
            fields = {"truncate_prompt_tokens": count}
            reply = router.complete(prompt, echo=True, max_tokens=1, extra_body=fields)
            assert (reply.choices[0].text, reply.usage.prompt_tokens) == (f"{kept}H", len(kept))
    fields = {"truncate_prompt_tokens": 2, "truncation_side": "right"}
    assert (
        router.complete("abc", echo=True, max_tokens=1, extra_body=fields).choices[0].text == "abH"
    )
    overlong = [{"role": "user", "content": "x" * 100_000}]
    reply = router.chat(overlong, max_tokens=96, extra_body={"truncate_prompt_tokens": -1})
    assert reply.usage.prompt_tokens == 4000
    assert cluster.tokenizer.decode(cluster.generates[-1].prompt).endswith("assistant\n")


def test_allowed_token_ids_reach_the_worker(cluster, router):
    router.chat(extra_body={"allowed_token_ids": [9, 7]})
    assert cluster.generates[0].sampling.allowed_token_ids == (9, 7)


def test_prompt_logprobs_have_vllms_shape(cluster, router):
    def entry(token_id, logprob, rank):
        text = cluster.tokenizer.decode([token_id])
        return {str(token_id): {"logprob": logprob, "rank": rank, "decoded_token": text}}

    # The simulated worker gives each token its id as its rank, and 40 as the likeliest.
    expected = [None, *(entry(t, -t / 1024, t) | entry(40, -1, 1) for t in (71, 72))]
    asked = {"prompt": [70, 71, 72], "extra_body": {"prompt_logprobs": 1}}
    for choice in router.complete(**asked, n=2, max_tokens=0).choices:
        assert (choice.prompt_logprobs, choice.logprobs) == (expected, None)
    first, *rest = (chunk.choices[0].to_dict() for chunk in router.complete(**asked, stream=True))
    assert first["prompt_logprobs"] == expected
    assert not any("prompt_logprobs" in choice for choice in rest)
    both = router.complete(**asked, echo=True, logprobs=3, max_tokens=1).choices[0]
    assert (both.prompt_logprobs, len(both.logprobs.top_logprobs[1])) == (expected, 4)
    reply = router.chat(extra_body={"prompt_logprobs": 0})
    listed = [int(token) for position in reply.prompt_logprobs[1:] for token in position]
    assert listed == cluster.generates[-1].prompt[1:]
