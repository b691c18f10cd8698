"""The grammar of a whole answer, in llguidance's Lark syntax. It leaves reasoning and text free."""

import json

from intarsia.schemas.lark import json_rules, literal
from intarsia_runtime.tokenizers.base import Tokenizer
from intarsia_worker.text.answer_shape import AnswerShape, Thinking
from intarsia_worker.text.calls.arguments import shared_rules
from intarsia_worker.text.grammar import Grammar, grammar_tokenizer

_GAP = r"/\n{1,2}/?"  # between a thought and what is held to a schema


def answer_grammar(shape: AnswerShape, tokenizer: Tokenizer) -> Grammar | None:
    """None where the answer is free, or is all of it JSON."""
    thinks = shape.thinking in (Thinking.OPTIONAL, Thinking.BEGUN)
    if not (shape.functions or (thinks if shape.json_schema else shape.bars_calls)):
        return None
    param = "tools" if shape.functions else "response_format"
    return Grammar.from_source(answer_lark(shape), grammar_tokenizer(tokenizer), param)


def answer_lark(shape: AnswerShape) -> str:
    tags = shape.tags
    is_free = not (shape.must_call or shape.json_schema)
    after_thought = "thought answer" if is_free else f"thought {_GAP} answer"
    start = {
        Thinking.BEGUN: after_thought,
        Thinking.OPTIONAL: f"{tags.in_grammar(shape.thought_tags.opening)} {after_thought} | answer",
    }
    rules = [f"start: {start.get(shape.thinking, 'answer')}", "TEXT: /(?s:.*)/", *_answer_rules(shape)]
    if shape.thinking in start:
        rules.append(_text_until("thought", shape.thought_tags.closing, shape))
    if shape.functions:
        rules += _call_rules(shape)
    return "\n".join(rules)


def _answer_rules(shape: AnswerShape) -> list[str]:
    opening = shape.call_format.opening
    calls = f"{shape.tags.in_grammar(opening)} calls"
    if shape.must_call:
        return [f"answer: {calls}"]
    if shape.json_schema:
        value, rules = json_rules(json.loads(shape.json_schema), "json", keeps_order=True)
        return [f"answer: {value}" + (f" | {calls}" if shape.functions else ""), rules]
    if shape.bars_calls:  # TEXT already leaves out a tag that is a token
        return ["answer: NO_CALL", f"NO_CALL: TEXT & ~(TEXT {literal(opening)} TEXT)"]
    if shape.calls_may_follow_text:
        empty_list = shape.tags.in_grammar(shape.call_format.empty_list)
        no_calls = f" | opening {empty_list}" if empty_list else ""
        return [f"answer: TEXT | opening calls{no_calls}", _text_until("opening", opening, shape)]
    return ["answer: TEXT | opening calls", rf"opening[lazy]: /\s*/ {literal(opening)}"]


def _text_until(name: str, tag: str, shape: AnswerShape) -> str:
    return f"{name}{'' if shape.tags.is_token(tag) else '[lazy]'}: TEXT {shape.tags.in_grammar(tag)}"


def _call_rules(shape: AnswerShape) -> list[str]:
    call_format, written = shape.call_format, shape.tags.in_grammar
    lead, tail = written(call_format.head.removeprefix(call_format.opening)), written(call_format.tail)
    more = (
        f"({written(call_format.between or '')} call){{0,{shape.max_calls - 1}}}"
        if shape.max_calls > 1
        else ""
    )
    names = range(len(shape.functions))
    return [
        f"calls: {lead} call {more} {tail}",
        "call: " + " | ".join(f"call_{index}" for index in names),
        *(
            f"call_{index}: {literal(name)} {written(call_format.middle)} {arguments.expression}"
            for index, (name, arguments) in zip(names, shape.functions.items(), strict=True)
        ),
        *(arguments.rules for arguments in shape.functions.values()),
        shared_rules(written),
    ]
