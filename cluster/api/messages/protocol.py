"""The bodies of /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from seriatim.cluster.api.inputs.fields import (
    BOOKKEEPING,
    UNSUPPORTED,
    Fields,
    GenerationRequest,
    ImageLink,
    Int,
    Items,
    JsonSchema,
    ModelRequest,
    Phrase,
    TokenCount,
    WeightVersionSpan,
)
from seriatim.cluster.api.inputs.messages import UNSUPPORTED_IN_PROMPTS, Effort, PromptOptions
from seriatim.cluster.api.inputs.tools import MAX_TOOLS, FunctionName

BlockType = Literal[
    "text",
    "image",
    "document",
    "search_result",
    "thinking",
    "redacted_thinking",
    "tool_use",
    "tool_result",
    "tool_reference",
    "tool_addition",
    "tool_removal",
]
StopReason = Literal[
    "end_turn", "max_tokens", "stop_sequence", "tool_use", "pause_turn", "model_context_window_exceeded"
]


def _as_blocks(content: Any) -> Any:
    """A text is short for one text block."""
    if isinstance(content, str | Mapping):
        content = [content]
    if not isinstance(content, list | tuple):
        return content
    return [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]


Blocks = Annotated[Items["Block"], BeforeValidator(_as_blocks)]


class Source(ImageLink):
    """Where an image's or a document's content is."""

    bookkeeping = frozenset({"media_type", "file_id"})  # The bytes tell an image's format.

    type: Literal["base64", "url", "text", "content", "file"]
    url: str = ""
    data: str = ""
    content: Blocks = []

    @property
    def link(self) -> ImageLink:
        if self.type == "url":
            return self
        return ImageLink.model_construct(url=f"data:;base64,{self.data}")


class NamedTool(Fields):
    """The tool that a system message adds or removes."""

    type: Literal["tool_reference"] = "tool_reference"
    name: str


class Block(Fields):
    """One block of content. Its type says which of the fields it has."""

    bookkeeping = frozenset(
        {"cache_control", "citations", "caller", "data", "parsed_output", "status", "toolset_name"}
    )

    type: BlockType = "text"
    text: str | None = None
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    thinking: str = ""
    signature: str = ""
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | str = {}
    tool_use_id: str | None = None
    content: Blocks = []
    is_error: bool = False
    tool_name: str | None = None
    tool: NamedTool | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, given: Any) -> Any:
        kind = given.get("type") if isinstance(given, Mapping) else None
        if isinstance(kind, str) and kind not in get_args(BlockType):
            raise ValueError(f"a block of type {kind[:80]!r} is not supported")
        return given


def nested(blocks: Sequence[Block], path: str) -> Iterator[tuple[str, Block]]:
    """Each block with its path, and after it those that it holds."""
    for index, block in enumerate(blocks):
        yield (own := f"{path}[{index}]"), block
        yield from nested(block.content, f"{own}.content")
        if isinstance(block.source, Source):
            yield from nested(block.source.content, f"{own}.source.content")


class JsonFormat(Fields):
    """A schema for the answer."""

    type: Literal["json_schema"] = "json_schema"
    schema_: JsonSchema = Field(alias="schema")


class OutputConfig(Fields):
    """How hard the model thinks, and the form of its answer."""

    effort: Effort | None = None
    format: JsonFormat | None = None


class InputMessage(Fields):
    """One message of a conversation. A whole reply may be sent back as one."""

    bookkeeping = frozenset(
        {"id", "type", "model", "stop_reason", "stop_sequence", "usage", "cache_control"}
        | {"seed", "system_fingerprint", "template_date"}
    )

    role: Literal["user", "assistant", "system"]
    content: Blocks = []
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: OutputConfig | None = None


class Tool(Fields):
    """A tool that the model may call. One of another type than `custom` is Anthropic's to define or run."""

    bookkeeping = frozenset({"cache_control", "allowed_callers"})

    type: str = "custom"
    name: FunctionName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: Items[dict[str, Any]] = []
    strict: bool = False
    defer_loading: bool = False
    eager_input_streaming: bool = False

    @model_validator(mode="before")
    @classmethod
    def _without_hosted_options(cls, given: Any) -> Any:
        if not isinstance(given, Mapping) or given.get("type") in (None, "custom"):
            return given
        if given["type"] == "function":
            raise ValueError("is in OpenAI's form; here a tool has a name and an input_schema, and no type")
        return {"type": given["type"], "name": given.get("name")}


class ToolChoice(Fields):
    """Whether the reply may or must call a tool."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    """Whether the model thinks before it answers, and whether the reply shows that."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Int | None = None
    display: str = "summarized"


class CountTokensRequest(ModelRequest, PromptOptions):
    """The fields that decide a prompt, which are the body of /v1/messages/count_tokens."""

    unsupported = {**UNSUPPORTED_IN_PROMPTS, "mcp_servers": ([],), "container": ()}
    bookkeeping = BOOKKEEPING | {"cache_control", "inference_geo", "speed", "diagnostics", "betas"}

    messages: Items[InputMessage] = Field(min_length=1)
    system: Blocks = []
    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(lambda given: {"type": given} if isinstance(given, str) else given)
    ] = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: dict[str, Any] | None = None

    def blocks(self) -> Iterator[tuple[str, Block]]:
        """All of the messages' blocks, with their paths."""
        for index, message in enumerate(self.messages):
            yield from nested(message.content, f"messages[{index}].content")

    def image_links(self) -> dict[str, ImageLink]:
        return {
            f"{path}.source": block.source.link
            for path, block in self.blocks()
            if block.type == "image" and isinstance(block.source, Source)
        }

    def unhonoured_fields(self) -> list[str]:
        """Those that agents always send, and that a reply can do without."""
        paths = [f"tools[{index}]" for index, tool in enumerate(self.tools) if tool.type != "custom"]
        if self.thinking and self.thinking.budget_tokens is not None:
            paths.append("thinking.budget_tokens")
        return [*paths, "context_management"] if self.context_management else paths


class MessagesRequest(GenerationRequest, CountTokensRequest):
    """The body of a Messages request."""

    unsupported = {**UNSUPPORTED, **CountTokensRequest.unsupported, "logprobs": (False,)}
    bookkeeping = CountTokensRequest.bookkeeping

    max_tokens: TokenCount | None = Field(None, ge=0)
    stop_sequences: Items[Phrase] = Field([], max_length=64)
    output_format: JsonFormat | None = None  # Where the beta had it.

    def own_json_schema(self) -> tuple[str, JsonSchema] | None:
        if self.output_config.format:
            return "output_config.format.schema", self.output_config.format.schema_
        return ("output_format.schema", self.output_format.schema_) if self.output_format else None


class TokenCountReply(BaseModel):
    """The length of a prompt."""

    input_tokens: int


class ContentBlock(BaseModel):
    """One block of a reply. Its type says which of the fields it has."""

    type: Literal["text", "thinking", "tool_use"]
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None


class OutputTokensDetails(BaseModel):
    """How much of the output was thinking."""

    thinking_tokens: int


class MessageUsage(BaseModel):
    """A reply's token counts. The prompt's are `input_tokens` and `cache_read_input_tokens` together."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: OutputTokensDetails | None = None


class MessageReply(BaseModel):
    """A whole reply."""

    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    system_fingerprint: str
    seed: int
    template_date: str
    content: list[ContentBlock]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage
    weight_versions: list[WeightVersionSpan] | None = None


class EventDelta(BaseModel):
    """What an event adds to a block, or to the message."""

    type: Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"] | None = None
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    weight_versions: list[WeightVersionSpan] | None = None


class MessageEvent(BaseModel):
    """One event of a streamed reply. Its type says which of the fields it has."""

    type: Literal[
        "message_start",
        "content_block_start",
        "content_block_delta",
        "content_block_stop",
        "message_delta",
        "message_stop",
    ]
    message: MessageReply | None = None
    index: int | None = None
    content_block: ContentBlock | None = None
    delta: EventDelta | None = None
    usage: MessageUsage | None = None
