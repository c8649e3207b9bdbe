"""A command that worked in a release means the same in every later one."""

import argparse
import importlib

import pytest

from warmkv.cli.abbreviations import ABBREVIABLE, spell_out
from warmkv.cli.main import main


def flags_of(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"warmkv.cli.{command}").add_arguments(parser)
    return {flag for flag in parser._option_string_actions if flag.startswith("--")}


@pytest.fixture
def parse(monkeypatch):
    def parse(*arguments):
        parsed = []
        monkeypatch.setattr(f"warmkv.cli.{arguments[0]}.run", parsed.append)
        main(list(arguments))
        return parsed[0]

    return parse


@pytest.mark.parametrize(
    ("command", "count"),
    [("serve", 34), ("status", 2), ("batch", 22), ("bench", 14), ("simulate", 40)],
)
def test_released_flags_remain_and_no_new_flag_is_taken_for_one_of_them(command, count):
    flags = sorted(flags_of(command))
    assert len(set(ABBREVIABLE[command]) & set(flags)) == len(ABBREVIABLE[command]) == count
    assert spell_out(command, flags) == flags


def test_a_released_prefix_keeps_its_meaning_beside_a_new_flag_that_shares_it(parse):
    parsed = parse("serve", "--c", "a=b", "--s=name", "--no-ex", "--compute-dtype", "float32")
    assert (parsed.chat_template, parsed.served_model_name) == ("a=b", "name")
    assert (parsed.exact, parsed.compute_dtype) == (False, "float32")


@pytest.mark.parametrize("flag", ["--compute", "--stream-interval", "--max"])
def test_a_prefix_of_a_new_flag_or_of_several_old_ones_is_refused(parse, capsys, flag):
    with pytest.raises(SystemExit):
        parse("serve", flag, "1")
    assert f"unrecognized arguments: {flag}" in capsys.readouterr().err


def test_what_is_no_flag_stays_as_it_is(parse):
    parsed = parse("batch", "--o", "-", "--model", "", "--", "--rev")
    assert (str(parsed.output), parsed.model, str(parsed.input)) == ("-", "", "--rev")
