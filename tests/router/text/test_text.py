"""Tokenizing, templating and detokenizing, against the libraries that define them."""

import json
import random
import shutil

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers

from router.errors import ApiError
from router.text.output import OutputFormat, OutputParser
from router.text.template import ChatTemplate
from router.text.tokenizer import Tokenizer
from tests.router.text.conversations import conversation_of

FRAGMENTS = ["the", " ferry", " ", "\n", "渡", "船", "🛳️", "é", "ab", "a", "b", ".", "\ufffd"]
# Uses what real templates use: white space control, loop controls, namespaces and filters.
TEMPLATE = """{{ bos_token }}
{% set state = namespace(turns=0) %}
{% if tools is not none %}
    {% for tool in tools %}{{ tool | tojson(indent=2) }}{% endfor %}
{% endif %}
{% for message in messages %}
    {% set state.turns = state.turns + 1 %}
    [{{ message.role }} {{ message.tool_call_id }}]{{ message.reasoning_content }}
    {% generation %}{{ message.content | trim }}{% endgeneration %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}
    {{- eos_token }}
{% endfor %}
{% if add_generation_prompt %}[{{ state.turns }} {{ mood }} {{ strftime_now('%C') }}]{% endif %}
"""
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"x": "<é>"}}}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " 渡し船? 🛳️\n"},
    {"role": "assistant", "content": "", "reasoning_content": "Hmm.", "tool_calls": [CALL]},
    {"role": "tool", "content": "42", "tool_call_id": "1"},
    {"role": "system", "content": "Be briefer."},
    {"role": "assistant", "content": "It is"},
]
TOOLS = [{"type": "function", "function": {"parameters": {"type": "object"}, "name": "f"}}]


def render(folder, **fields):
    return ChatTemplate(folder).render(conversation_of(**fields))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Built as Llama 2's and Mistral's are."""
    symbols = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abthe.é", "ab", "▁a"]
    vocabulary = {symbol: i for i, symbol in enumerate(symbols)}
    model = models.BPE(vocabulary, [("a", "b"), ("▁", "a")], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    path = tmp_path_factory.mktemp("sentencepiece")
    tokenizer.save(str(path / "tokenizer.json"))
    return str(path)


@pytest.mark.parametrize("template", ["the model's", "inline", "file", "named"])
@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"add_generation_prompt": True, "tools": TOOLS},
        {"continue_final_message": True},
    ],
)
def test_prompts_equal_those_of_transformers(smollm2, tmp_path, template, options):
    shutil.copy(f"{smollm2}/tokenizer.json", tmp_path)
    with open(f"{smollm2}/tokenizer_config.json") as file:
        settings = json.load(file)
    if template == "inline":
        settings["chat_template"] = TEMPLATE
    elif template == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    elif template == "named":
        sources = {"default": settings["chat_template"], "tool_use": TEMPLATE}
        settings["chat_template"] = [{"name": n, "template": t} for n, t in sources.items()]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path)
    text = render(tmp_path, messages=CONVERSATION, chat_template_kwargs={"mood": 3}, **options)
    assert text == oracle.apply_chat_template(CONVERSATION, tokenize=False, mood=3, **options)
    expected = oracle.apply_chat_template(CONVERSATION, return_dict=False, mood=3, **options)
    assert Tokenizer(tmp_path).encode(text, False) == expected


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_fails_is_a_bad_request(tmp_path, source, complaint):
    if source:
        (tmp_path / "chat_template.jinja").write_text(source)
    with pytest.raises(ApiError, match=complaint) as raised:
        render(tmp_path, messages=CONVERSATION)
    assert raised.value.status == 400


def detokenize(parser, token_ids, draws):
    events = []
    while token_ids and not parser.matched:
        step = draws.randint(1, 4)
        events, token_ids = events + parser.feed(token_ids[:step]), token_ids[step:]
    return text_of(events + parser.finish(cut_off=False))


def text_of(events):
    return "".join(event.text for event in events)


def test_any_tokens_decode_as_the_library_decodes_them(smollm2):
    tokenizer = Tokenizer(smollm2)
    oracle = tokenizers.Tokenizer.from_file(f"{smollm2}/tokenizer.json")
    everything = list(range(tokenizer.size))
    partial = [i for i in everything if "\ufffd" in oracle.decode([i])]
    draws = random.Random(0)
    samples = [draws.choices(partial + everything[:300], k=12) for _ in range(1000)]
    for token_ids in [everything, *samples]:
        for skip in False, True:
            pieces = tokenizer.without_special_tokens() if skip else tokenizer.pieces
            text = detokenize(OutputParser(OutputFormat(), pieces, []), token_ids, draws)
            assert text == oracle.decode(token_ids, skip_special_tokens=skip)


@pytest.mark.parametrize("kind", ["smollm2", "sentencepiece", "folder"])
def test_text_ends_before_the_first_stop_string_at_any_batching(request, kind):
    tokenizer = Tokenizer(request.getfixturevalue(kind))
    for seed in range(1000):
        draws = random.Random(seed)
        text = "".join(draws.choices(FRAGMENTS, k=20))
        stops = ["".join(draws.choices(FRAGMENTS, k=draws.randint(1, 3))) for _ in range(seed % 4)]
        token_ids = tokenizer.encode(text, False)
        matches = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        end, start = min(matches, default=(len(text), len(text)))
        parser = OutputParser(OutputFormat(), tokenizer.pieces, stops)
        assert detokenize(parser, token_ids, draws) == text[:start], seed
        lengths = [len(tokenizer.pieces[i]) for i in token_ids[: parser.tokens]]
        assert sum(lengths[:-1]) < len(text[:end].encode()) <= sum(lengths), seed


def test_a_text_is_called_too_long_only_if_it_is(smollm2):
    tokenizer = Tokenizer(smollm2)
    sparse = " internationalization" * 2000
    assert not tokenizer.surely_longer(sparse, len(tokenizer.encode(sparse, False)))
    assert tokenizer.surely_longer(sparse, 500)


def test_only_what_could_become_a_stop_string_is_held_back(folder):
    tokenizer = Tokenizer(folder)
    parser = OutputParser(OutputFormat(), tokenizer.pieces, ["aab"])
    released = [text_of(parser.feed([i])) for i in tokenizer.encode("xaaac", False)]
    assert released == ["x", "", "", "a", "aac"]
