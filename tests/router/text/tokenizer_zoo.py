"""Small tokenizers of many shapes, and texts that try their edges."""

import json

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters

# ruff: noqa: RUF001
FRAGMENTS = [
    *["a", "b", "ab", "the", "B", "it", "'s", "'", "s", "1", "23", "4567", "²", "_", "-", "="],
    *[" ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "\u2028", "\x1c", "\0"],
    *[",", ".", ";", "(", ")", '"', "/", ":", "<", ">", "[", "]", "|", "▁", "、", "。", "，"],
    *["渡", "船", "ふ", "ネ", "ー", "я", "ω", "한", "\u1100", "\u1161", "\u11a8", "न", "ก", "ب"],
    *["é", "e", "\u0301", "\u0338", "\u093c", "\u3099", "\u200d", "🛳️", "ﬁ", "İ"],
]
ADDED = ["<s>", "</s>", "<m>", "<m>>", "<m", "m><", "[a]", "a b", "b.", ".a", "ab", "  ", " <x>"]
ADDED += ["\n", "aa", "<S>", "<e\u0301>", "e\u0301", "z", "<x> ", "<<", "渡。"]
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _bytes_after(pattern):
    split = splitters.Split(Regex(pattern), "isolated")
    return splitters.Sequence([split, splitters.ByteLevel(False, use_regex=False)])


# Each gives a normalizer and a pre-tokenizer.
BYTE_LEVEL = {
    "gpt2": (None, splitters.ByteLevel(False)),
    "prefix space": (None, splitters.ByteLevel(True)),
    "digits": (None, splitters.Sequence([splitters.Digits(), splitters.ByteLevel(False)])),
    "llama3": (None, _bytes_after(LLAMA_3)),
    "qwen": (normalizers.NFC(), _bytes_after(LLAMA_3.replace("{1,3}", ""))),
    "lines": (None, _bytes_after(r"[^\n]+")),
    "unsplit": (None, splitters.ByteLevel(False, use_regex=False)),
    "stripped": (
        normalizers.Sequence([normalizers.Strip(), normalizers.Lowercase()]),
        splitters.ByteLevel(False),
    ),
}
SENTENCEPIECE = {
    **{
        f"metaspace {scheme} {'split' if split else 'whole'}": (
            None,
            splitters.Metaspace(prepend_scheme=scheme, split=split),
        )
        for scheme in ("first", "always", "never")
        for split in (True, False)
    },
    "phrases": (None, splitters.Metaspace(prepend_scheme="first", split=False)),
    "unigram": (None, splitters.Metaspace()),
    "nfkc": (normalizers.NFKC(), splitters.Metaspace(prepend_scheme="first")),
    "llama2": (
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        None,
    ),
}
KINDS = [*BYTE_LEVEL, *SENTENCEPIECE]


def random_text(draws, fragments, count):
    return "".join(draws.choices(fragments, k=count))


def trained(kind, draws):
    """Merges are learnt across words where possible, so that a wrong cut changes the tokens."""
    corpus = [random_text(draws, FRAGMENTS, 8) for _ in range(1500)]
    if kind in BYTE_LEVEL:
        tokenizer = tokenizers.Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = splitters.ByteLevel(False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        options = {"initial_alphabet": splitters.ByteLevel.alphabet()}
    else:
        tokenizer = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
        tokenizer.pre_tokenizer = splitters.Metaspace(split="whole" in kind)
        tokenizer.decoder = decoders.Metaspace()
        options = {"special_tokens": ["<unk>"], "limit_alphabet": 55}
    trainer = trainers.BpeTrainer(vocab_size=1500, show_progress=False, **options)
    tokenizer.train_from_iterator(corpus, trainer)
    if kind == "unigram":
        pieces = sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id)
        tokenizer.model = models.Unigram([(piece, -draws.uniform(1, 9)) for piece in pieces], 0)
    normalizer, splitter = (BYTE_LEVEL | SENTENCEPIECE)[kind]
    described = json.loads(tokenizer.to_str())
    for name, stage in ("normalizer", normalizer), ("pre_tokenizer", splitter):
        described[name] = None if stage is None else json.loads(stage.__getstate__())
    return json.dumps(described)


def with_random_additions(described, draws):
    """Adds tokens with random options, and a random post-processor."""
    tokenizer = tokenizers.Tokenizer.from_str(described)
    for content in draws.sample(ADDED, draws.randint(0, 5)):
        options = {name: draws.random() < 0.2 for name in ("single_word", "lstrip", "rstrip")}
        options["normalized"] = draws.random() < 0.4
        if content.isspace():  # the library panics if stripping leaves nothing of a token
            options.update(lstrip=False, normalized=False)
        tokenizer.add_tokens([AddedToken(content, **options)])
    if template := draws.choice([None, "B $A", "$A E", "B B $A E", "$A E $A"]):
        tokenizer.post_processor = processors.TemplateProcessing(
            single=template, special_tokens=[("B", 1), ("E", 2)]
        )
    return tokenizer
