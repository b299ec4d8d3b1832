"""Kimi's tokenizer, as it is published, against the tiktoken library."""

import hashlib
import inspect
import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import splintr
import tiktoken

from engine.sample.grammar import Grammars
from engine.sample.grammar_matcher import mask_words
from engine.tokenizer_files import BYTE_SPELLINGS, KIMI_WORDS, tokenizer_file
from protocol.errors import ConfigError
from router.config import RouterConfig
from router.text.chat import ChatFormat
from router.text.tokenizer import Tokenizer
from tests.router.text import tokenizer_zoo as zoo
from tests.router.text.conversations import conversation_of
from tests.router.text.writers import KIMI_TOKENS, write_kimi
from tests.support.kimi_tokenizer import save_kimi_tokenizer

NAMES = ["[BOS]", "[EOS]", "<|im_end|>", None, *KIMI_TOKENS, "<think>", "</think>"]
FRAGMENTS = [*zoo.FRAGMENTS, "'LL", "ABC", "Ab", "\u3005", "\u01c5", "\u02b0", "\x85", "\U00020000"]


# These are the ranks and the digest of tiktoken.model in moonshotai/Kimi-K2.6, as in K2 and K2.5.
PUBLISHED_RANKS = 163_584
PUBLISHED_SHA256 = "b6c497a7469b33ced9c38afb1ad6e47f03f5e5dc05f15930799210ec050c5103"
published_too = pytest.mark.parametrize("tokens", ["trained", "published"], indirect=True)


@pytest.fixture(scope="module")
def tokens(request):
    if getattr(request, "param", None) == "published":
        copy = splintr.Tokenizer.from_pretrained("kimi_k2")
        return [bytes(copy.decode_token_bytes(rank)) for rank in range(PUBLISHED_RANKS)]
    trained = json.loads(zoo.trained("unsplit", random.Random(0)))["model"]["vocab"]
    to_bytes = {spelling: byte for byte, spelling in BYTE_SPELLINGS.items()}
    learnt = [t.translate(to_bytes).encode("latin-1") for t in sorted(trained, key=trained.get)]
    return [*learnt, b"ABCAb"]  # No merges lead to the last.


@pytest.fixture
def kimi(tokens, tmp_path):
    save_kimi_tokenizer(tmp_path, tokens, NAMES)
    return tmp_path


@published_too
def test_texts_have_tiktokens_tokens_whole_or_cut(kimi, tokens):
    names = dict(enumerate(NAMES, len(tokens)))
    added = range(len(tokens), len(tokens) + 256)
    oracle = tiktoken.Encoding(
        "kimi",
        pat_str=KIMI_WORDS,
        mergeable_ranks={token: rank for rank, token in enumerate(tokens)},
        special_tokens={names.get(i) or f"<|reserved_token_{i}|>": i for i in added},
    )
    tokenizer = Tokenizer(str(kimi))
    assert tokenizer.size == oracle.n_vocab
    ids = list(range(tokenizer.size))
    assert [tokenizer.pieces[i] for i in ids] == oracle.decode_tokens_bytes(ids)
    assert list(tokenizer.cuts.segments("a b", 1)) == ["a", " b"]
    fragments = [*FRAGMENTS, "<|im_end|>", "<think>", f"<|reserved_token_{added[3]}|>"]
    for seed in range(500):
        text = zoo.random_text(random.Random(seed), fragments, 40)
        expected = oracle.encode(text, allowed_special="all")
        assert tokenizer.encode(text, True) == expected, text
        parts = tokenizer.cuts.segments(text, 1)
        assert [i for part in parts for i in tokenizer.encode(part, False)] == expected, text
        assert tokenizer.decode(expected) == text


def test_a_word_that_is_a_token_needs_no_merges(kimi, tokens):
    assert Tokenizer(str(kimi)).encode("ABCAb", True) == [len(tokens) - 1]


@pytest.mark.parametrize("tokens", ["published"], indirect=True)
def test_the_published_file_gives_another_implementations_tokens(kimi):
    assert hashlib.sha256((kimi / "tiktoken.model").read_bytes()).hexdigest() == PUBLISHED_SHA256
    tokenizer, oracle = Tokenizer(str(kimi)), splintr.Tokenizer.from_pretrained("kimi_k2")
    assert (tokenizer.size, tokenizer.token_id("<|im_end|>")) == (163_840, 163_586)
    sources = sorted(Path(inspect.getfile(Tokenizer)).parent.rglob("*.py"))
    texts = [path.read_text(encoding="utf-8") for path in sources]
    # Text made of the vocabulary's own tokens reaches the merges of every script.
    draws = random.Random(0)
    texts += [tokenizer.decode(draws.choices(range(PUBLISHED_RANKS), k=500)) for _ in range(200)]
    for text in texts:
        if not any(name in text for name in NAMES if name):
            assert tokenizer.encode(text, True) == oracle.encode_ordinary(text)


def test_words_part_at_han_at_capitals_and_after_three_digits(tmp_path):
    words = ["渡船", "ferry", "Boat", " WE'LL", " ", "123", "4", "!?\n", " ", " go"]
    tokens = [*(bytes([i]) for i in range(256)), *(w.encode() for w in words if len(w) > 1)]
    save_kimi_tokenizer(tmp_path, tokens, [])
    tokenizer = Tokenizer(str(tmp_path))
    assert [tokenizer.decode([i]) for i in tokenizer.encode("".join(words), True)] == words


class Answering:
    """What grammars need of a sequence."""

    prompt_length = 0
    tokens = ()
    grammar = None


@published_too
def test_a_worker_follows_the_grammar_of_a_forced_call(kimi):
    (kimi / "chat_template.jinja").write_text("{# <|tool_call_begin|> </think> #}")
    tokenizer = Tokenizer(str(kimi))
    chat = ChatFormat(RouterConfig(folder=str(kimi), served_model_name="model"), tokenizer)
    tools = [{"function": {"name": "tide", "parameters": {"properties": {"port": {}}}}}]
    output = chat.output_format(conversation_of([], tools=tools, tool_choice="required"), "")
    model = SimpleNamespace(vocab_size=tokenizer.size, eos_token_ids=[tokenizer.token_id("[EOS]")])
    grammars = Grammars(tokenizer_file(kimi), model)

    def allows(text):
        sequence, masks = Answering(), np.zeros((1, mask_words(tokenizer.size)), np.int32)
        sequence.sampling = SimpleNamespace(grammar=output.grammar)
        for token in tokenizer.encode(text + "[EOS]", False):
            assert grammars.fill(masks, [(sequence, [])]) == []
            if not masks[0, token // 32] >> token % 32 & 1:
                return False
            sequence.tokens += (token,)
        return True

    assert allows("<think>the 船</think>" + write_kimi([("tide", {"port": "渡船"})]))
    assert not allows(write_kimi([("time", {})]))


def test_a_tokenizer_json_comes_first(kimi, folder):
    (kimi / "tokenizer.json").symlink_to(f"{folder}/tokenizer.json")
    assert Tokenizer(str(kimi)).size == Tokenizer(folder).size


@pytest.mark.parametrize(
    ("name", "old", "new", "complaint"),
    [
        ("tiktoken.model", " 2\n", "\n", "line 3 is not a token in base64"),
        ("tiktoken.model", "IQ==", "I!==", "line 1 is not a token in base64"),
        ("tiktoken.model", " 2\n", " 3\n", "must count up from 0"),
        ("tiktoken.model", "IQ==", "AAAAAAAA", "a token for each byte"),
        ("tiktoken.model", "IQ==", "AAAA" * 400, "line 1 is over 1024 bytes"),
        ("tiktoken.model", "IQ==", "version https://git-lfs", "Git LFS pointer"),
        ("tokenizer_config.json", "_kimi", "_other", "only Kimi's way is known"),
        ("tokenizer_config.json", '"content"', '"text"', "added_tokens_decoder in .*content"),
        ("tokenizer_config.json", '{"1', '{"91', "can add the ids .* but not 91"),
        ("tokenizer_config.json", "[BOS]", "<think>", "exists already"),
    ],
    ids=lambda value: value[:24],
)
def test_a_file_that_cannot_be_used_is_named(kimi, name, old, new, complaint):
    (kimi / name).write_text((kimi / name).read_text().replace(old, new, 1))
    with pytest.raises(ConfigError, match=complaint):
        Tokenizer(str(kimi))
