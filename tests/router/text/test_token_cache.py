"""A turn encodes only its new text, and gets the tokens that the whole text would."""

import gc
import json
import random
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
import tokenizers

from protocol.status import ModelInfo
from router.api.dialects.chat import ChatDialect
from router.api.dialects.completions import CompletionsDialect
from router.api.preprocessor import RequestPreprocessor
from router.config import RouterConfig
from router.errors import ApiError
from router.text.token_cache import SEGMENT_LENGTH, TokenCache
from router.text.tokenizer import Tokenizer
from tests.router.text import tokenizer_zoo as zoo

MODEL = ModelInfo(max_model_len=1 << 20, vocab_size=1 << 18, eos_token_ids=(), prefix_block=256)
# The segment in which a text parts from an earlier one is encoded again.
SLACK = SEGMENT_LENGTH + 200


@pytest.fixture
def encoded(monkeypatch):
    """Gives a function that returns how many characters were encoded since its last call."""
    lengths, encode = [], Tokenizer.encode

    def counting(self, text, add_special_tokens):
        lengths.append(len(text))
        return encode(self, text, add_special_tokens)

    def count():
        total, lengths[:] = sum(lengths), []
        return total

    monkeypatch.setattr(Tokenizer, "encode", counting)
    return count


def prose(seed, words=4000):
    draws = random.Random(seed)
    return " ".join(f"{draws.choice(['ferry', 'pier', 'tide'])}{i % 7}" for i in range(words))


def builder(folder):
    return RequestPreprocessor(RouterConfig(folder=folder, served_model_name="model"))


def job_of(jobs, model=MODEL, **fields):
    dialect = ChatDialect if "messages" in fields else CompletionsDialect
    return jobs.build(dialect(msgspec.json.encode(fields)).request, model)


def tokens_of(jobs, model=MODEL, **fields):
    return list(job_of(jobs, model, **fields).prompts[0].token_ids)


def compare_with_whole(folder, oracle, fragments, draws, texts):
    """Cuts at every place that is called safe, and returns how many there were."""
    tokenizer = Tokenizer(str(folder))
    cache, cuts = TokenCache(tokenizer, length=1), 0
    for _ in range(texts):
        text, special = zoo.random_text(draws, fragments, 40), draws.random() < 0.5
        expected = oracle.encode(text, add_special_tokens=special).ids
        segments = list(tokenizer.cuts.segments(text, 1))
        assert list(cache.encode(text, special, "")) == expected, segments
        cuts += len(segments) - 1
    return cuts


@pytest.mark.parametrize("kind", zoo.KINDS)
def test_segments_give_the_whole_texts_tokens_whatever_the_tokenizer(tmp_path, kind):
    draws, cuts = random.Random(kind), 0
    described = zoo.trained(kind, draws)
    for _ in range(25):
        oracle = zoo.with_random_additions(described, draws)
        oracle.save(str(tmp_path / "tokenizer.json"))
        added = [token.content for token in oracle.get_added_tokens_decoder().values()]
        fragments = zoo.FRAGMENTS + zoo.ADDED + [*added, " ", "a"] * 6
        cuts += compare_with_whole(tmp_path, oracle, fragments, draws, 20)
    assert cuts > 200


@pytest.mark.parametrize("model", ["deepseek_v4", "smollm2"])
def test_segments_give_the_whole_texts_tokens_with_real_tokenizers(request, model):
    folder = request.getfixturevalue(model)
    oracle = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    added = [token.content for token in oracle.get_added_tokens_decoder().values()]
    added = [content for content in added if "place" not in content]
    fragments = zoo.FRAGMENTS * 6 + added + [token[:-2] for token in added] + ["DSML\uff5c"] * 9
    assert compare_with_whole(folder, oracle, fragments, random.Random(0), 500) > 1000


@pytest.mark.parametrize(
    ("kind", "between_words"),
    [
        *((kind, True) for kind in ("gpt2", "llama3", "qwen", "unigram", "metaspace first whole")),
        *((kind, False) for kind in ("lines", "stripped", "phrases", "llama2")),
    ],
)
def test_a_tokenizer_is_cut_between_words_only_where_that_is_proven(tmp_path, kind, between_words):
    backend = tokenizers.Tokenizer.from_str(zoo.trained(kind, random.Random(0)))
    backend.add_special_tokens(["<s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    segments = list(Tokenizer(str(tmp_path)).cuts.segments("the ferry<s>", 1))
    assert segments == (["the", " ferry", "<s>"] if between_words else ["the ferry", "<s>"])


def test_no_cut_is_made_at_an_added_token_whose_space_a_neighbour_may_strip(tmp_path):
    oracle = tokenizers.Tokenizer.from_str(zoo.trained("metaspace always split", random.Random(0)))
    oracle.add_tokens([tokenizers.AddedToken("<x> ", normalized=True)])
    oracle.add_tokens([tokenizers.AddedToken("[s]", normalized=False, lstrip=True)])
    oracle.save(str(tmp_path / "tokenizer.json"))
    cache = TokenCache(Tokenizer(str(tmp_path)), length=1)
    assert list(cache.encode("a<x> [s]", False, "")) == oracle.encode("a<x> [s]").ids


def test_a_cut_is_found_after_a_long_run_without_any(smollm2):
    cuts = Tokenizer(smollm2).cuts
    for length in range(16_360, 16_400):
        assert list(cuts.segments("=" * length + "<|im_end|>", 1)) == ["=" * length, "<|im_end|>"]


@pytest.mark.parametrize("model", ["deepseek_v4", "smollm2"])
def test_turns_rewinds_and_shared_system_prompts_encode_only_what_is_new(request, encoded, model):
    jobs = builder(request.getfixturevalue(model))
    system = {"role": "system", "content": prose("system")}
    turns = [
        {"role": role, "content": prose(i, 1000)}
        for i, role in enumerate(["user", "assistant"] * 4)
    ]
    other = {"role": "user", "content": prose("other", 500)}
    tokens_of(jobs, messages=[system, *turns[:5]])
    for known, new in (5, turns[5:7]), (2, [other]), (0, [other]):
        encoded()
        tokens = tokens_of(jobs, messages=[system, *turns[:known], *new])
        assert encoded() <= sum(len(message["content"]) for message in new) + SLACK
        assert tokens == jobs.tokenizer.encode(jobs.tokenizer.decode(tokens), False)


@pytest.mark.parametrize(
    "text", [prose(0), "渡し船は朝に出ます。" * 3000], ids=["words", "no spaces"]
)
def test_a_document_that_grows_encodes_only_its_end(smollm2, encoded, text):
    jobs = builder(smollm2)
    tokens_of(jobs, prompt=text[:20_000])
    for end in range(20_000, 25_000, 701):
        encoded()
        tokens = tokens_of(jobs, prompt=text[:end])
        assert encoded() <= 701 + SLACK
        assert tokens == jobs.tokenizer.encode(text[:end], True)


def test_nothing_is_shared_across_salts(folder, encoded):
    jobs, text = builder(folder), prose(0)
    for salt in "", "a", "b":
        tokens_of(jobs, prompt=text, cache_salt=salt)
        assert encoded() == len(text)
    tokens_of(jobs, prompt=text, cache_salt="a")
    assert encoded() <= SLACK


def test_a_salt_cannot_pass_for_the_start_of_a_text(folder):
    tokenizer = Tokenizer(folder)
    cache = TokenCache(tokenizer, length=1)
    cache.encode("bc d", False, "a")
    assert list(cache.encode("c d", False, "ab")) == tokenizer.encode("c d", False)


def test_tokenize_keeps_a_text_only_under_a_salt_that_it_was_given(folder, encoded):
    jobs, text = builder(folder), prose(0)
    expected = jobs.tokenizer.encode(text, True)
    for salt, is_cached in (None, False), ("", False), (None, True), ("a", False), ("a", True):
        encoded()
        assert list(jobs.tokenize(text, True, salt)) == expected
        assert (encoded() <= SLACK) == is_cached


def test_memory_is_bounded_and_what_is_in_use_stays(folder, encoded):
    capacity, kept = 100_000, prose("kept", 300)
    cache = TokenCache(Tokenizer(folder), capacity, length=64)
    texts = [prose(seed, 300) for seed in range(40)]
    cache.encode(kept, False, "")
    tracemalloc.start()
    try:
        for text in texts:
            cache.encode(text, False, "")
            encoded()
            cache.encode(kept, False, "")
            assert encoded() <= 64
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held <= capacity
    cache.encode(texts[0], False, "")
    assert encoded() == len(texts[0])


def test_threads_that_evict_each_others_segments_get_the_right_tokens(folder):
    tokenizer = Tokenizer(folder)
    cache = TokenCache(tokenizer, capacity=8000, length=8)
    texts = [prose(seed % 5, 20 + seed % 30) for seed in range(400)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            found = list(threads.map(lambda text: list(cache.encode(text, False, "")), texts))
    finally:
        sys.setswitchinterval(interval)
    assert found == [tokenizer.encode(text, False) for text in texts]


@pytest.mark.parametrize("unit", ["word ", "="])
def test_a_text_far_over_the_context_is_refused_from_its_opening(folder, encoded, unit):
    model = msgspec.structs.replace(MODEL, max_model_len=4096)
    with pytest.raises(ApiError, match="too long: over 4096 tokens"):
        tokens_of(builder(folder), model, prompt=unit * 1_000_000)
    assert encoded() < 50_000


def test_a_long_text_of_few_tokens_fits_and_is_cached_too(smollm2, encoded):
    jobs, text = builder(smollm2), " ".join(["internationalization"] * 2000)
    expected = jobs.tokenizer.encode(text, True)
    model = msgspec.structs.replace(MODEL, max_model_len=len(expected) + 1)
    for _ in range(2):
        encoded()
        assert tokens_of(jobs, model, prompt=text) == expected
    assert encoded() <= SLACK


def test_a_cached_token_outside_the_models_vocabulary_is_refused(smollm2):
    jobs, text = builder(smollm2), "internationalization" + " a" * 5000
    model = msgspec.structs.replace(MODEL, vocab_size=max(tokens_of(jobs, prompt=text)))
    with pytest.raises(ApiError, match="outside the vocabulary"):
        tokens_of(jobs, model, prompt=text)


def test_a_vocabulary_may_have_gaps(folder, tmp_path):
    described = json.loads(Path(folder, "tokenizer.json").read_text())
    described["model"]["vocab"]["a"] = 70_000
    (tmp_path / "tokenizer.json").write_text(json.dumps(described))
    assert tokens_of(builder(str(tmp_path)), prompt="aa") == [70_000, 70_000]


@pytest.mark.parametrize("prompt", ["text", [1, 2, 3]])
def test_the_cycle_collector_does_not_walk_prompts(folder, prompt):
    (prepared,) = job_of(builder(folder), prompt=prompt).prompts
    assert len(prepared.token_ids) > 1 and int not in map(
        type, gc.get_referents(prepared.token_ids)
    )


def test_the_cycle_collector_does_not_walk_what_a_router_started_with(simulate):
    older = [[]]
    simulate()
    assert not any(walked is older for walked in gc.get_objects())
