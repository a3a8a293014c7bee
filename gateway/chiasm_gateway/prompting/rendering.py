"""From a conversation to the text of its prompt."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pydantic_core

from chiasm.core.errors import ChiasmError, Code, invalid
from chiasm.core.limits import MAX_TEXT_CHARACTERS
from chiasm.models import ModelSpec
from chiasm_gateway.media.parts import MediaPart
from chiasm_gateway.prompting import syntax
from chiasm_gateway.prompting.control_tokens import ControlTokens
from chiasm_gateway.prompting.conversation import (
    Conversation,
    Message,
    ToolCall,
    with_one_system_message,
)
from chiasm_gateway.prompting.template import ChatTemplate
from chiasm_gateway.validation import MAX_IGNORED_FIELDS, Json

# LMDeploy's tag for an image's place. The image's layout brings its own <img>.
_LMDEPLOY_TAG = re.compile("<img><IMAGE_TOKEN></img>|<IMAGE_TOKEN>")
# The tags of the model cards. Unlike LMDeploy's, these may also be ordinary text.
_TAG = re.compile("<image>")
_PHI3_TAG = re.compile(r"<image>|<\|image_[0-9]{1,4}\|>")
_OWN_VARIABLES = ("add_generation_prompt", "messages", "self", "tools")
# Marks where a message that is to be continued ends. Only the gateway can write a lone surrogate.
_CONTINUE_HERE = "\ud801"


@dataclass(frozen=True)
class RenderedPrompt:
    """A prompt as text, with one placeholder for each picture, page and video."""

    text: str
    # In the order of their placeholders.
    files: Sequence[MediaPart] = ()
    thinking: syntax.Thinking = "none"
    # Whether its first turn is one that other requests are likely to share.
    has_system_turn: bool = False


class Renderer:
    """Applies the chat template. `default_variables` are the operator's, for the template."""

    def __init__(
        self,
        spec: ModelSpec,
        template: ChatTemplate,
        controls: ControlTokens,
        default_variables: Json | None = None,
    ) -> None:
        self.template = template
        self._controls = controls
        self._reads_images = spec.vision is not None
        # A template may number videos apart from pictures. Its text for one is then replaced by a
        # picture's, which is safe only if no client can type that text.
        self._shows_videos = controls.escape(template.video_text) != template.video_text
        self._tag = _PHI3_TAG if spec.template == "phi3-vision" else _TAG
        self._default_variables = default_variables or {}
        self._check_variables(self._default_variables)

    def render(self, conversation: Conversation, slots: Iterable[int] = ()) -> RenderedPrompt:
        """`slots` has each file's count of placeholders, in the prompt's order; by default, 1."""
        messages = self._in_readable_order(conversation)
        tools = [] if conversation.tool_choice.mode == "none" else conversation.tools
        if (tools or any(m.tool_calls for m in messages)) and not self.template.tool_syntax:
            message = f"The model's chat template has no tools in the {syntax.CALL_OPEN} syntax."
            raise invalid(f"{message} --chat-template can give it another.", "tools")
        texts = (
            part for m in messages for part in [*m.parts, m.reasoning] if isinstance(part, str)
        )
        check_length(texts, "messages")
        images: list[MediaPart] = []
        counts = itertools.chain(slots, itertools.repeat(1))
        turns = [self._for_template(message, images, counts) for message in messages]
        if conversation.ending == "continue":
            _mark_end(turns[-1])
        text = self.template.render(
            turns,
            tools=self._controls.escape_json([tool.definition for tool in tools]) or None,
            add_generation_prompt=conversation.ending == "new turn",
            **self._variables(conversation),
        )
        if self._shows_videos and any(part.selection.video for part in images):
            text = text.replace(self.template.video_text, self.template.image_text)
        if conversation.ending == "continue":
            text = _cut_at_mark(text)
        check_length([text], "messages")
        has_system_turn = bool(tools) or messages[0].role == "system"
        return RenderedPrompt(text, images, _thinking(text, conversation), has_system_turn)

    def unread_settings(self, conversation: Conversation) -> list[str]:
        """The fields of the request that the template has no use for."""
        read = self.template.variables
        unread = [f"chat_template_kwargs.{name}" for name in conversation.variables.keys() - read]
        effort = conversation.reasoning_effort
        if effort not in (None, "none") and read.isdisjoint(
            {"enable_thinking", "reasoning_effort"}
        ):
            unread.append("reasoning_effort")
        return [path[:200] for path in sorted(unread)[:MAX_IGNORED_FIELDS]]

    def _in_readable_order(self, conversation: Conversation) -> Sequence[Message]:
        """Agents send system messages anywhere. Some templates read only one, at the start."""
        messages = conversation.messages
        continues_one = conversation.ending == "continue" and messages[-1].role == "system"
        if continues_one or self.template.shows_later_system_messages:
            return messages
        return with_one_system_message(sorted(messages, key=lambda m: m.role != "system"))

    def _variables(self, conversation: Conversation) -> Json:
        self._check_variables(conversation.variables)
        variables = dict(self._default_variables)
        if effort := conversation.reasoning_effort:
            variables["enable_thinking"] = effort != "none"
            if effort != "none" and "reasoning_effort" in self.template.variables:
                variables["reasoning_effort"] = self.template.nearest_effort(effort)
        escaped: Json = self._controls.escape_json(conversation.variables)
        return variables | escaped

    def _check_variables(self, variables: Json) -> None:
        if taken := variables.keys() & {*_OWN_VARIABLES, *self.template.tokens}:
            raise invalid(f"The variable {min(taken)} cannot be set.", "chat_template_kwargs")

    def _for_template(
        self, message: Message, images: list[MediaPart], counts: Iterator[int]
    ) -> Json:
        """Appends the message's files to `images`, in the order in which the prompt has them."""
        escape = self._controls.escape
        texts = [part for part in message.parts if isinstance(part, str)]
        own_images = [part for part in message.parts if isinstance(part, MediaPart)]
        content: str | list[Json]
        if placed := self._placing_tag(message, texts, len(own_images)):
            image_text = self.template.image_text
            content = []
            for text in texts:
                first, *following = map(escape, placed.split(text))
                rest = "".join(image_text * next(counts) + after for after in following)
                content.append({"type": "text", "text": first + rest})
            own_images = _in_order_of_tags(own_images, placed.findall("\n".join(texts)))
        elif isinstance(message.content, str) or not message.content:
            content = escape("".join(texts))
        else:
            content = []
            for part in message.content:
                if isinstance(part, str):
                    content.append({"type": "text", "text": escape(part)})
                else:
                    is_video = part.selection.video and self._shows_videos
                    content += [{"type": "video" if is_video else "image"}] * next(counts)
        images += own_images
        extras = self._controls.escape_json(_extras(message, self.template.tool_syntax))
        return {"role": message.role, "content": content, **extras}

    def _placing_tag(
        self, message: Message, texts: list[str], images: int
    ) -> re.Pattern[str] | None:
        """The tag by which the message's text says where its images go, if it does."""
        if message.role != "user" or not self._reads_images:
            return None
        if tags := sum(text.count("<IMAGE_TOKEN>") for text in texts):
            if tags != images:
                problem = f"A message has {tags} <IMAGE_TOKEN> and {images} images."
                raise invalid(f"{problem} They must match.", "messages")
            return _LMDEPLOY_TAG
        if images and images == sum(len(self._tag.findall(text)) for text in texts):
            return self._tag
        return None


def check_length(texts: Iterable[str], param: str) -> None:
    if (length := sum(map(len, texts))) > MAX_TEXT_CHARACTERS:
        message = f"The text has {length} characters; the limit is {MAX_TEXT_CHARACTERS}."
        raise ChiasmError(Code.REQUEST_TOO_LARGE, message, param)


def _in_order_of_tags(images: list[MediaPart], tags: list[str]) -> list[MediaPart]:
    """Phi-3-vision's tags are numbered, and the lowest number means the first picture."""
    numbers = [int(re.sub("[^0-9]", "", tag) or 0) for tag in tags]
    if len(set(numbers)) < len(numbers):
        return images
    return [images[sorted(numbers).index(number)] for number in numbers]


def _extras(message: Message, tool_syntax: syntax.ToolSyntax | None) -> Json:
    """A message's other keys, as templates read them."""
    extras: Json = {"tool_call_id": message.tool_call_id} if message.role == "tool" else {}
    if message.reasoning is not None:
        extras["reasoning_content"] = message.reasoning
    for call in message.tool_calls:
        arguments = _parsed(call.arguments)
        if tool_syntax == "xml" and not isinstance(arguments, dict):
            arguments = _parameters_so_far(call)
        function = {"name": call.name, "arguments": arguments}
        entry = {"id": call.id, "type": "function", "function": function}
        extras.setdefault("tool_calls", []).append(entry)
    return extras


def _parsed(arguments: str) -> Any:
    """Templates expect an object. The arguments of a call that was cut short stay a string."""
    try:
        return json.loads(arguments or "{}")
    except ValueError:
        return arguments


def _parameters_so_far(call: ToolCall) -> Json:
    """The XML form is written one parameter at a time, so even a cut call must be an object."""
    if call.arguments.strip() in ("", "null"):
        return {}
    with contextlib.suppress(ValueError):
        found = pydantic_core.from_json(call.arguments.encode(), allow_partial=True)
        if isinstance(found, dict):
            return found
    message = f"The arguments of an earlier call of {call.name} are not a JSON object."
    raise invalid(message, "messages")


def _mark_end(turn: Json) -> None:
    """The space after the mark shows whether the template strips the ends of a message."""
    if isinstance(turn["content"], str):
        turn["content"] += f"{_CONTINUE_HERE} "
    elif "text" in turn["content"][-1]:
        turn["content"][-1]["text"] += f"{_CONTINUE_HERE} "
    else:
        raise invalid(
            "The last message must end in text to be continued.", "continue_final_message"
        )


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.partition(_CONTINUE_HERE)
    if not mark:
        message = (
            "The model's chat template leaves out the last message, so it cannot be continued."
        )
        raise invalid(message, "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()


def _thinking(text: str, conversation: Conversation) -> syntax.Thinking:
    if conversation.ending == "continue":
        last = conversation.messages[-1]
        own = "".join(part for part in last.parts if isinstance(part, str))
        is_open = own.rfind(syntax.THINK_OPEN) > own.rfind(syntax.THINK_CLOSE)
        return "open" if is_open and last.role == "assistant" else "none"
    tail = text[-64:].rstrip()
    if tail.endswith(syntax.THINK_OPEN):
        return "open"
    return "none" if tail.endswith(syntax.THINK_CLOSE) else "optional"
