"""The tags in which models write their thinking and their tool calls.

The grammars hold an answer to this syntax, and the parsers in `generation` read it.
"""

from typing import Literal

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
# Between the thinking and the answer.
AFTER_THINKING = "\n\n"
# Where an answer stands when it begins: inside a <think> that the prompt opened, free to open one,
# or with no thinking to come.
Thinking = Literal["open", "optional", "none"]

# "json" is the syntax of Hermes, Qwen2.5 and Qwen3, and "xml" that of Qwen3.5.
ToolSyntax = Literal["json", "xml"]
CALL_OPEN = "<tool_call>"
BETWEEN_CALLS = "\n"

JSON_BEFORE_NAME = '\n{"name": "'
JSON_AFTER_NAME = '", "arguments": '
# JSON arguments hold no raw line break, so this cannot occur in them.
JSON_CALL_CLOSE = "}\n</tool_call>"

XML_BEFORE_NAME = "\n<function="
XML_AFTER_NAME = ">\n"
XML_PARAMETER_OPEN = "<parameter="
XML_PARAMETER_CLOSE = "\n</parameter>\n"
XML_CALL_CLOSE = "</function>\n</tool_call>"
