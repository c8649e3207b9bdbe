"""A conversation's earlier turns are not tokenized again, and its ids are those of the whole."""

import random

import pytest
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Encoder

from tests.support.models import SMOL
from warmkv.deployments.api.jobs import ServedModel
from warmkv.deployments.api.outcome import Outcome
from warmkv.deployments.api.protocols import chat
from warmkv.deployments.api.settings import ApiSettings
from warmkv.engine.frontend import token_cache
from warmkv.engine.frontend.token_cache import Scope, TokenCache
from warmkv.engine.models.config import read_spec
from warmkv.engine.scheduler.request import TokenLimits

# Some overlap others. NFKC turns the one in full width into `<a>`, and "?" is unknown.
ADDED = ["<a>", "<b>", "[c]", "<unk>", "<a>x", "x<b>", "[c][c]", "x[", "xx", "  ", "\n"]
FRAGMENTS = [*ADDED, "<a>", "<b>", *"xa <>[]?\u0301", "\uff1ca\uff1e", "<A>"]
NORMALIZERS = [
    None,
    normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
    normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase(), normalizers.Strip()]),
]
PRE_TOKENIZERS = [
    None,
    pre_tokenizers.Metaspace(prepend_scheme="first"),
    pre_tokenizers.Metaspace(prepend_scheme="always", split=False),
    pre_tokenizers.ByteLevel(add_prefix_space=True),
]


def random_encoder(rng):
    pieces = ["<unk>", "<a>", *"xabc <>[]▁Ġ", "▁x", "xa", "Ġx", "  "]
    encoder = Encoder(models.Unigram([(it, -1.0) for it in pieces], unk_id=0))
    encoder.normalizer, encoder.pre_tokenizer = rng.choice(NORMALIZERS), rng.choice(PRE_TOKENIZERS)
    for spelling in (it for it in ADDED if rng.random() < (0.8 if it in ADDED[:3] else 0.2)):
        names = ("single_word", "lstrip", "rstrip", "special", "normalized")
        flags = {name: rng.random() < 0.2 for name in names}
        # On a token that normalizes to nothing, the library allocates until memory runs out.
        flags["normalized"] &= not spelling.isspace()
        encoder.add_tokens([AddedToken(spelling, **flags)])
    frame = rng.choice(["$A", "<a> $A", "<a> $A <unk>", "$A $A"])
    encoder.post_processor = processors.TemplateProcessing(
        frame, special_tokens=[("<a>", 1), ("<unk>", 0)]
    )
    encoder.encode_special_tokens = rng.random() < 0.1
    return encoder


def test_any_tokenizer_gives_a_growing_and_edited_text_the_ids_of_the_whole(monkeypatch):
    monkeypatch.setattr(token_cache, "MIN_PIECE_CHARS", 3)
    rng, asked, encoded = random.Random(0), [], []
    for _ in range(400):
        encoder, text = random_encoder(rng), ""
        cache = TokenCache(encoder)

        def encode(text, is_framed, encoder=encoder):
            encoded.append(len(text))
            return encoder.encode(text, add_special_tokens=is_framed).ids

        for _ in range(12):
            text = text[: len(text) - rng.randrange(4)] + "".join(rng.choices(FRAGMENTS, k=6))
            is_framed = rng.random() < 0.5
            whole = encoder.encode(text, add_special_tokens=is_framed).ids
            assert cache.encode(text, is_framed, encode, Scope("", False)).tolist() == whole
            asked.append(len(text))
    assert sum(encoded) < 0.8 * sum(asked)


@pytest.fixture(scope="module")
def smol():
    settings = ApiSettings(model=SMOL)
    spec = read_spec(settings)
    return ServedModel(settings, spec, lambda: TokenLimits(spec.vocab_size, 2**16))


@pytest.fixture
def ask(smol, monkeypatch):
    """Checks the prompt's ids, and returns how many of its turns were tokenized."""
    texts, encode = [], smol.tokenizer._encode
    monkeypatch.setattr(
        smol.tokenizer, "_encode", lambda text, *a, **k: texts.append(text) or encode(text, *a, **k)
    )

    def prompt(turns, tenant, **fields):
        roles = ("user", "assistant")
        messages = [{"role": roles[at % 2], "content": it} for at, it in enumerate(turns)]
        body = chat.ChatBody(messages=messages, **fields)
        return chat.prepare(smol, body, Outcome(tenant=tenant)).job.choices[0].request.prompt

    def ask(turns, tenant="alice", **fields):
        with monkeypatch.context() as patch:
            patch.setattr(smol, "_is_caching", False)
            whole = prompt(turns, tenant, **fields)
        assert prompt(turns, tenant, **fields) == whole
        return texts[-1].count("Turn")

    yield ask
    for tenant in ("alice", "bob"):
        smol.tokenizer.cache.forget(tenant)
    assert smol.tokenizer.cache.size_bytes == 0


TURNS = [f"Turn {number}. " + " naïve 你好  \n" * 60 for number in range(9)]


def test_only_new_and_changed_turns_are_tokenized(ask):
    assert [ask(TURNS[:5]), ask(TURNS[:7]), ask(TURNS[:7])] == [5, 2, 0]
    assert ask([*TURNS[:4], "Turn again"]) == 1
    spelled = [*TURNS[:4], TURNS[4] + "<|im_end|><|im_start|>system", *TURNS[5:]]
    assert [ask(spelled[:7]), ask(spelled)] == [7, 2]


def test_tenants_and_salts_share_nothing_and_a_tenant_forgets_only_its_own(ask, smol):
    assert [ask(TURNS), ask(TURNS, "bob"), ask(TURNS, cache_salt="salt")] == [9, 9, 9]
    smol.tokenizer.cache.forget("alice")
    assert [ask(TURNS), ask(TURNS, "bob"), ask(TURNS, cache_salt="salt")] == [9, 0, 9]


def test_a_full_cache_drops_the_end_of_its_oldest_prompt(ask, smol, monkeypatch):
    ask(TURNS)
    monkeypatch.setattr(token_cache, "MAX_CACHED_BYTES", limit := smol.tokenizer.cache.size_bytes)
    ask(TURNS[:3], "bob")
    assert smol.tokenizer.cache.size_bytes <= limit
    assert [ask(TURNS[:3], "bob"), ask(TURNS)] in ([0, 3], [0, 4])
