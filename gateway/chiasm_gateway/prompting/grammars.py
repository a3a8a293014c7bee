"""Writes an output format, tools and thinking as one grammar, in llguidance's Lark syntax."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llguidance.gbnf_to_lark import any_to_lark

from chiasm.core.errors import ChiasmError, Code, invalid
from chiasm.core.limits import MAX_GRAMMAR_BYTES
from chiasm_gateway.prompting import syntax
from chiasm_gateway.prompting.conversation import (
    ChoiceFormat,
    Conversation,
    Function,
    JsonFormat,
    OutputFormat,
    RegexFormat,
    ToolChoice,
)
from chiasm_gateway.prompting.schemas import enforceable, json_rule, literal, regex_terminal
from chiasm_gateway.prompting.xml_tools import Signature


@dataclass(frozen=True)
class Grammar:
    """What an answer must follow, and what its parser needs to know of that."""

    # For the whole output, with any thinking. Empty if the output is free text.
    source: str = ""
    # For what follows the thinking.
    answer_source: str = ""
    # None if the answer cannot call tools.
    tool_syntax: syntax.ToolSyntax | None = None
    # Whether text may come before the calls. Otherwise an answer is either text or calls.
    text_before_calls: bool = False
    # By the function's name, for the XML syntax.
    signatures: Mapping[str, Signature] = field(default_factory=dict)


def callable_functions(conversation: Conversation) -> list[Function]:
    choice, functions = conversation.tool_choice, [tool.function for tool in conversation.tools]
    if choice.mode == "none":
        return []
    missing = set(choice.names or ()) - {function.name for function in functions}
    if choice.names is not None:
        functions = [function for function in functions if function.name in choice.names]
    if missing or (not functions and choice.mode == "required"):
        raise invalid("tool_choice asks for a function that is not in tools.", "tool_choice")
    return functions


def build_grammar(
    output_format: OutputFormat | None,
    functions: Sequence[Function] = (),
    choice: ToolChoice | None = None,
    tool_syntax: syntax.ToolSyntax | None = None,
    thinking: syntax.Thinking = "none",
) -> Grammar:
    """The format and the tools bind only what follows the thinking."""
    if not (output_format or functions):
        return Grammar()
    formatted = _format_rule(output_format) if output_format else ""
    signatures = {}
    if functions and choice:
        if tool_syntax == "xml":
            signatures = {function.name: Signature.of(function) for function in functions}
        rules = _answer_with_calls(formatted, choice, thinking)
        rules += _call_rules(functions, signatures, choice)
    else:
        rules = [f"answer: {formatted}"]
    answer_source = "\n".join(["start: answer", *rules])
    source = "\n".join([*_start_rules(thinking), *rules])
    param = "tools" if functions else "response_format"
    try:
        size = len(source.encode())
    except UnicodeError:
        raise invalid("The grammar holds a lone surrogate, which is not Unicode.", param) from None
    if size > MAX_GRAMMAR_BYTES:
        message = f"{param} makes a grammar of {size} bytes; the limit is {MAX_GRAMMAR_BYTES}."
        raise ChiasmError(Code.REQUEST_TOO_LARGE, message, param)
    return Grammar(
        source, answer_source, tool_syntax if functions else None, not formatted, signatures
    )


def _start_rules(thinking: syntax.Thinking) -> list[str]:
    if thinking == "none":
        return ["start: answer"]
    opening = literal(syntax.THINK_OPEN) if thinking == "optional" else ""
    thought = f"thought {literal(syntax.AFTER_THINKING)}"
    return [
        f"start: ({thought}){'?' if opening else ''} answer",
        f"thought[lazy]: {opening} /(?s:.*)/ {literal(syntax.THINK_CLOSE)}",
    ]


def _format_rule(wanted: OutputFormat) -> str:
    if isinstance(wanted, JsonFormat):
        schema = enforceable(wanted.schema, strict=wanted.strict, param="response_format")
        return json_rule(schema, strict=wanted.strict)
    if isinstance(wanted, RegexFormat):
        return regex_terminal(wanted.pattern)
    if isinstance(wanted, ChoiceFormat):
        return " | ".join(map(literal, wanted.choices))
    try:
        return f"%lark {{\n{any_to_lark(wanted.source[: MAX_GRAMMAR_BYTES + 1])}\n}}"
    except Exception as error:  # the converter raises plain Exception
        reason = str(error).partition("\n")[0][:200]
        message = f"The grammar is in neither Lark's nor GBNF's syntax: {reason}"
        raise invalid(message, "structured_outputs.grammar") from None


def _answer_with_calls(formatted: str, choice: ToolChoice, thinking: syntax.Thinking) -> list[str]:
    opening = literal(syntax.CALL_OPEN)
    if choice.mode == "required":
        return [f"answer: {opening} calls"]
    if formatted:
        return [f"answer: formatted | {opening} calls", f"formatted: {formatted}"]
    # Otherwise a tag that the model only quotes while it thinks would start a call.
    not_thought = f" & ~/{syntax.THINK_OPEN}(?s:.*)/" if thinking == "optional" else ""
    return [
        "answer: TEXT | lead_in calls",
        f"lead_in[lazy]: TEXT {opening}",
        f"TEXT: /(?s:.*)/{not_thought}",
    ]


def _call_rules(
    functions: Sequence[Function], signatures: Mapping[str, Signature], choice: ToolChoice
) -> list[str]:
    """The rule `calls` is all that follows the first call's opening tag."""
    calls, rules = [], []
    for n, function in enumerate(functions):
        name, arguments = function.name, f"arguments_{n}"
        if signatures:
            head = syntax.XML_BEFORE_NAME + name + syntax.XML_AFTER_NAME
            calls.append(f"{literal(head)} {arguments}")
            rules += signatures[name].rules(arguments)
        else:
            head = syntax.JSON_BEFORE_NAME + name + syntax.JSON_AFTER_NAME
            calls.append(f"{literal(head)} {arguments} {literal(syntax.JSON_CALL_CLOSE)}")
            schema = {"type": "object"} | (function.parameters or {"additionalProperties": False})
            schema = enforceable(schema, strict=function.strict, param="tools")
            rules.append(f"{arguments}: {json_rule(schema, strict=function.strict)}")
    more = f"({literal(syntax.BETWEEN_CALLS + syntax.CALL_OPEN)} call)*" if choice.parallel else ""
    return [f"calls: call {more}", f"call: {' | '.join(calls)}", *rules]
