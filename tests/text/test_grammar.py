"""Grammars allow what they should, and an answer under one is the same however it was run."""

import contextlib
import dataclasses
import json
import random
import subprocess
import sys
from array import array
from unittest import mock

import jsonschema
import numpy as np
import pytest
import tokenizers
from llguidance import LLMatcher, LLParserLimits
from tokenizers import decoders, models, pre_tokenizers

from tests.support.api import WEATHER
from tests.support.chat_model import save_chat_model
from tests.support.engines import assert_clean, build_engine, make_request
from tests.support.models import SMOL, edit_config
from tests.support.replies import reply_grammar
from warmkv import StructuredOutputsParams
from warmkv.engine.errors import RequestError
from warmkv.engine.frontend.lark import MAX_GRAMMAR_CHARS
from warmkv.engine.frontend.reply_formats import HERMES, LLAMA3
from warmkv.engine.frontend.reply_grammar import Calls, Reply, compile_reply
from warmkv.engine.frontend.tokenizer import Tokenizer
from warmkv.engine.models.config import read_spec
from warmkv.engine.settings import EngineSettings

PARAMETERS = WEATHER["function"]["parameters"]
OSLO = '{"city": "Oslo", "metric": true}'
HERMES_CALL = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'
LLAMA_CALL = f'{{"name": "weather", "parameters": {OSLO}}}'
DIGITS = {"type": "array", "items": {"enum": list(range(10))}, "minItems": 12, "maxItems": 12}


@pytest.fixture(scope="module")
def smol():
    return Tokenizer(read_spec(EngineSettings(model=SMOL)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat_model"))


def accepts(tokenizer, grammar, text):
    output = tokenizer.encode(text, add_special_tokens=False, limit=1000)
    try:
        return bool(tokenizer.grammars(grammar).allowed_tokens(output)[0] & 1 << 2)  # the end token
    except ValueError:
        return False


@pytest.mark.parametrize(
    ("tool_format", "parallel", "text", "accepted"),
    [
        (HERMES, False, HERMES_CALL, True),
        (HERMES, False, f"{HERMES_CALL}\n{HERMES_CALL}", False),
        (HERMES, True, f"{HERMES_CALL}\n{HERMES_CALL}", True),
        (HERMES, True, f"<think>\n1 < 2\n</think>\n\n{HERMES_CALL}", True),
        (HERMES, True, f"<think></think>so</think>{HERMES_CALL}", False),
        (HERMES, True, HERMES_CALL.replace("Oslo", "Rome"), False),
        (HERMES, True, "", False),
        (LLAMA3, True, LLAMA_CALL, True),
        (LLAMA3, True, LLAMA_CALL.replace(" true", "  true"), False),
        (LLAMA3, True, LLAMA_CALL[:-1], False),
    ],
)
def test_a_forced_call_is_in_the_models_own_format(smol, tool_format, parallel, text, accepted):
    calls = Calls(tool_format, {"weather": PARAMETERS}, parallel)
    assert accepts(smol, reply_grammar(smol, None, calls, "optional"), text) == accepted


@pytest.mark.parametrize(
    ("content", "right", "wrong"),
    [
        ({"grammar": '// Sums.\n?start: "1" ("+" "1")*'}, "1+1", "1+"),
        ({"json": {"type": "string", "pattern": r"^b[^]*$"}}, r'"b\n]"', '"c"'),
    ],
)
def test_other_tools_ways_of_writing_a_grammar(smol, content, right, wrong):
    grammar = compile_reply(smol, Reply(StructuredOutputsParams(**content)))
    assert not grammar.unenforced
    assert accepts(smol, grammar.source, right)
    assert not accepts(smol, grammar.source, wrong)


def test_a_schema_holds_through_preemption_and_a_resume_at_any_token(folder):
    tokenizer = Tokenizer(read_spec(EngineSettings(model=str(folder))))
    grammar = reply_grammar(tokenizer, DIGITS, None)
    engine = build_engine(folder, kv_cache_tokens=64, block_size=4, threads=1)

    def run(*requests):
        outputs = {request.id: list(request.output) for request in requests}
        for request in requests:
            engine.scheduler.add(request, tokenizer.grammars(grammar))
        while engine.has_work:
            for update in engine.step().updates:
                outputs[update.request_id].append(update.token)
        assert_clean(engine)
        return list(outputs.values())

    sampled = {"temperature": 1, "ignore_eos": False, "max_tokens": None}
    requests = [make_request([20 + seed], seed=seed, **sampled) for seed in range(4)]
    alone = [run(request)[0] for request in requests]
    for tokens in alone:
        jsonschema.validate(json.loads(tokenizer.decode(tokens[:-1])), DIGITS)
    assert run(*requests) == alone
    assert engine.scheduler.preemptions
    for done in range(1, len(alone[0])):
        assert run(dataclasses.replace(requests[0], output=tuple(alone[0][:done]))) == alone[:1]


@pytest.mark.parametrize("schema", [{"type": "object"}, DIGITS, PARAMETERS])
def test_drafts_leave_no_trace_in_later_masks(smol, schema):
    grammar, draw = reply_grammar(smol, schema, None), random.Random(0)
    punctuation = [it for it in range(49152) if set(smol.decode([it])) <= set(' {}[]":,-1a')]

    def pick(mask):
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
        return draw.choice([it for it in punctuation if bits[it]] or bits.nonzero()[0].tolist())

    for _ in range(40):
        drafting, plain, output = smol.grammars(grammar), smol.grammars(grammar), array("i")
        for _ in range(12):
            draft = ()
            for _ in range(draw.randrange(4)):
                draft += (pick(drafting.allowed_tokens(output, draft)),)
            afresh = smol.grammars(grammar).allowed_tokens(output + array("i", draft))
            assert drafting.allowed_tokens(output, draft) == afresh
            output.append(pick(plain.allowed_tokens(output)))


def test_a_grammar_is_compiled_once_for_each_tenant(smol):
    grammar = reply_grammar(smol, {"enum": ["a secret"]}, None)
    with mock.patch("warmkv.engine.frontend.grammar.LLMatcher", wraps=LLMatcher) as compilations:
        for tenant in "abab":
            smol.grammars(grammar, tenant)
    assert compilations.call_count == 2


def test_an_output_outside_its_grammar_fails_without_quoting_it(smol):
    constraint = smol.grammars(reply_grammar(smol, {"type": "array"}, None))
    output = smol.encode('["secret"}', add_special_tokens=False, limit=100)
    with pytest.raises(ValueError, match="could not be held to its schema") as raised:
        constraint.allowed_tokens(array("i", output))
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(("links", "nesting"), [(7000, 0), (3000, 4), (220, 100)])
def test_the_deepest_schemas_that_fit_the_limit_do_not_end_the_process(smol, links, nesting):
    definitions = {str(links): {"type": "integer"}}
    for link in range(links):
        schema = {"$ref": f"#/$defs/{link + 1}"}
        for _ in range(nesting):
            schema = {"items": schema}
        definitions[str(link)] = schema
    schema = {"$defs": definitions, "$ref": "#/$defs/0"}
    assert 0.8 * MAX_GRAMMAR_CHARS < len(json.dumps(schema)) < MAX_GRAMMAR_CHARS - 200
    with contextlib.suppress(RequestError):
        assert any(smol.grammars(reply_grammar(smol, schema, None)).allowed_tokens(array("i")))


def test_the_package_and_grammars_import_no_torch_or_transformers():
    code = (
        "import sys, warmkv.engine.frontend.grammar; from warmkv import SamplingParams;"
        "sys.exit(bool({'torch', 'transformers', 'ray'} & sys.modules.keys()))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_padding_and_truncation_saved_with_a_tokenizer_reach_no_prompt_and_no_grammar(tmp_path):
    def tokens_of_a_text():
        tokenizer = Tokenizer(read_spec(EngineSettings(model=str(tmp_path))))
        prompt = tokenizer.encode(OSLO, add_special_tokens=True, limit=1024)
        return prompt, tokenizer.grammars.vocabulary.tokenize_str(OSLO)

    path = str(save_chat_model(tmp_path) / "tokenizer.json")
    expected, saved = tokens_of_a_text(), tokenizers.Tokenizer.from_file(path)
    saved.enable_truncation(8)
    saved.enable_padding(length=64)
    saved.save(path)
    assert tokens_of_a_text() == expected


def test_an_answer_that_exhausts_the_lexer_does_not_spoil_its_grammar(smol, monkeypatch):
    limits = LLParserLimits(max_lexer_states=1000)
    monkeypatch.setattr("warmkv.engine.frontend.grammar._LIMITS", limits)
    grammar, rng = "start: /[ab]*a[ab]{16}c/", random.Random(0)
    assert not accepts(smol, grammar, "".join(rng.choices("ab", k=1500)) + "a" * 17 + "c")
    assert accepts(smol, grammar, "a" * 17 + "c")


def test_a_mistral_tokenizer_gets_the_fix_that_transformers_asks_for(tmp_path):
    save_chat_model(tmp_path)
    vocabulary = {f"w{index}": index for index in range(100_001)}
    vocabulary |= {it: 100_001 + n for n, it in enumerate(pre_tokenizers.ByteLevel.alphabet())}
    large = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    split = pre_tokenizers.Split(tokenizers.Regex("wrong"), "isolated")
    large.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(use_regex=False)]
    )
    large.decoder = decoders.ByteLevel()
    large.save(str(tmp_path / "tokenizer.json"))

    def is_fixed(model_type):
        edit_config(tmp_path, model_type=model_type, transformers_version="4.50.0")
        tokenizer = Tokenizer(read_spec(EngineSettings(model=str(tmp_path))))
        return "wrong" not in repr(tokenizer.pretrained.backend_tokenizer.pre_tokenizer)

    assert (is_fixed("mistral"), is_fixed("llama")) == (True, False)
