"""Short ways to a reply's grammar and to its parsed parts."""

from warmkv import StructuredOutputsParams
from warmkv.engine.frontend.reply import Arguments, Call, Reasoning, Text
from warmkv.engine.frontend.reply_formats import THINK
from warmkv.engine.frontend.reply_grammar import Reply, compile_reply


def reply_grammar(tokenizer, schema, calls, thinking="never", thoughts=THINK, *, is_free=False):
    content = None if schema is None else StructuredOutputsParams(json=schema)
    return compile_reply(tokenizer, Reply(content, calls, thinking, thoughts, is_free)).source


def parse_pieces(parser, pieces):
    """The reasoning, the content, and each call's name and arguments."""
    reasoning, content, calls = "", "", []
    for index, piece in enumerate(pieces, 1):
        for part in parser.feed(piece, is_last=index == len(pieces)):
            match part:
                case Reasoning(text):
                    reasoning += text
                case Text(text):
                    content += text
                case Call(name):
                    calls.append((name, ""))
                case Arguments(text):
                    calls[-1] = (calls[-1][0], calls[-1][1] + text)
    return reasoning, content, calls
