"""A conversation as chat completions write it."""

from typing import Annotated, Any, Literal

from pydantic import Field

from chiasm.core.errors import invalid
from chiasm_gateway.api.openai.schema import Tagged
from chiasm_gateway.media.parts import FileOptions, MediaPart
from chiasm_gateway.media.sizing import (
    Detail,
    ImageSize,
    ProcessorOptions,
    SizeSetting,
    detail_sizing,
)
from chiasm_gateway.prompting.conversation import (
    MAX_TOOLS,
    Conversation,
    Function,
    Message,
    TemplateSettings,
    Tool,
    ToolCall,
    ToolChoice,
    ToolName,
)
from chiasm_gateway.validation import Fields, Json, or_string, refusing, text_or, without_nulls

_PART_PATH = "messages[].content[]."
FunctionType = Annotated[Literal["function"], refusing("custom", instead="Use a function")]


class VideoUrl(FileOptions):
    """A video."""

    url: str = Field(
        description="A base64 data URL, bare base64, an http(s) URL, or an allowed file path."
    )


class ImageUrl(VideoUrl):
    """A picture, or a PDF or TIFF of several pages."""

    detail: Detail = Field(default="auto", description="A budget of tiles or pixels.")


class File(FileOptions):
    """A document, or any other file that the model reads."""

    file_data: str | None = Field(default=None, description="Whatever an image's url may be.")
    filename: str = Field(default="", description="Errors name it. The model is not shown it.")
    detail: Detail = Field(default="auto", description="A budget of tiles or pixels for each page.")


class Part(Tagged, ImageSize):
    """A text or a file. Qwen's examples put a picture's limits here, beside its `image_url`."""

    type: Annotated[
        Literal["text", "image_url", "file", "video_url", "refusal"],
        refusing("input_audio", "audio_url", instead="Send text, image_url, file or video_url"),
    ]
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[ImageUrl, or_string(lambda url: {"url": url}, ImageUrl)] | None = None
    file: File | None = None
    video_url: Annotated[VideoUrl, or_string(lambda url: {"url": url}, VideoUrl)] | None = None

    def content(self) -> str | MediaPart:
        if self.type in ("text", "refusal"):
            return (self.text if self.type == "text" else self.refusal) or ""
        path, sizing = f"{_PART_PATH}{self.type}.", self.sizing(_PART_PATH)
        if self.type == "video_url" and (video := self.video_url):
            return video.media(video.url, "Video", path, fallback=sizing)
        if self.type == "image_url" and (image := self.image_url):
            sizing += detail_sizing(path + "detail", image.detail)
            return image.media(image.url, "Image", path, fallback=sizing)
        if not (file := self.file) or file.file_data is None:
            raise invalid("A file needs its file_data: Chiasm stores no files.", "messages")
        sizing += detail_sizing(path + "detail", file.detail)
        return file.media(file.file_data, "File", path, filename=file.filename, fallback=sizing)


class CalledFunction(Fields):
    """The function of an earlier call."""

    name: ToolName
    arguments: str = ""


class ChatToolCall(Fields):
    """A call that the assistant made."""

    id: str = ""
    type: FunctionType = "function"
    index: Any = Field(default=None, description="Left over from a stream. It has no meaning here.")
    function: CalledFunction


class ChatMessage(Fields):
    """One turn of the conversation."""

    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"],
        refusing("function", instead="Use the role tool"),
    ]
    content: Annotated[str | list[Part], text_or(list[Part])] = ""
    refusal: str | None = Field(
        default=None, description="Stands for the content, if there is none."
    )
    reasoning_content: str | None = Field(
        default=None, description="The assistant's earlier thinking."
    )
    reasoning: str | None = Field(default=None, description="The same.")
    tool_calls: list[ChatToolCall] = Field(default=[])
    tool_call_id: str = ""

    def message(self) -> Message:
        content = self.content or self.refusal or ""
        return Message(
            "system" if self.role == "developer" else self.role,
            content if isinstance(content, str) else [part.content() for part in content],
            self.reasoning if self.reasoning_content is None else self.reasoning_content,
            [ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls],
            self.tool_call_id,
        )


class ChatTool(Fields):
    """A tool that the model may call."""

    type: FunctionType = "function"
    function: Function


class AllowedTools(Fields):
    """The tools, of those listed, that this answer may call."""

    mode: Literal["auto", "required"]
    tools: list[ChatTool] = Field(max_length=MAX_TOOLS)


class ChatToolChoice(Tagged):
    """One named function, or a subset of the tools."""

    type: Annotated[
        Literal["function", "allowed_tools"], refusing("custom", instead="Use a function")
    ]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class ChatInput(TemplateSettings, ImageSize):
    """The fields of a chat request that decide its prompt."""

    messages: list[ChatMessage] = Field(min_length=1)
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    chat_template_kwargs: Json = Field(default={}, description="Variables for the chat template.")
    tools: list[ChatTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | ChatToolChoice,
        text_or(ChatToolChoice, Literal["none", "auto", "required"]),
    ] = "auto"
    parallel_tool_calls: bool = True

    def conversation(self, data: Json) -> Conversation:
        """`data` is the body as the client wrote it."""
        written = [without_nulls(tool) for tool in data.get("tools") or ()]
        written = [tool if "type" in tool else {"type": "function"} | tool for tool in written]
        tools = [
            Tool(tool.function, as_written | {"function": without_nulls(as_written["function"])})
            for tool, as_written in zip(self.tools, written, strict=True)
        ]
        return Conversation(
            [message.message() for message in self.messages],
            tools,
            self._tool_choice(),
            self.ending(),
            self.reasoning_effort,
            self.chat_template_kwargs,
        )

    def request_sizing(self) -> list[SizeSetting]:
        return self.mm_processor_kwargs.sizing() + self.sizing("")

    def _tool_choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            return ToolChoice(choice, parallel=parallel)
        if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
            return ToolChoice(allowed.mode, [t.function.name for t in allowed.tools], parallel)
        assert choice.function
        return ToolChoice.named(choice.function.name)
