"""The bodies of /v1/responses."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Tag

from seriatim.cluster.api.inputs.fields import (
    ANY_OBJECT,
    BOOKKEEPING,
    UNSUPPORTED,
    Fields,
    GenerationRequest,
    ImageLink,
    Int,
    Items,
    JsonSchema,
    TokenCount,
    WeightVersionSpan,
    text_or_image,
)
from seriatim.cluster.api.inputs.history import plain_part
from seriatim.cluster.api.inputs.messages import UNSUPPORTED_IN_PROMPTS, Effort, PromptOptions
from seriatim.cluster.api.inputs.tools import MAX_TOOLS
from seriatim.cluster.api.responses.tools import NamedTools, Tool
from seriatim.cluster.protocol.errors import bad_field

ItemType = Literal[
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "additional_tools",
    "item_reference",
]
CALLS = ("function_call", "custom_tool_call")
OUTPUTS = ("function_call_output", "custom_tool_call_output")


def _known_part(given: Any) -> Any:
    if not isinstance(part := plain_part(given), dict):
        return part
    if part.get("type") == "image_url":  # As chat has it.
        link = part.get("image_url")
        return {"type": "input_image", "image_url": link.get("url") if isinstance(link, dict) else link}
    if part.get("type", "text") not in ("text", "reasoning", "input_image"):
        raise ValueError(f"content of type {part['type']!r} is not supported, only text and input_image")
    if part.get("file_id") is not None:
        raise ValueError("file_id is not supported, since no files are stored; give image_url")
    return part


def _known_item(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    if item.get("type") not in (None, *get_args(ItemType)):
        raise ValueError(f"an item of type {item['type']!r} is not supported")
    return {"type": "item_reference", **item} if item.keys() == {"id"} else item


class ContentPart(Fields):
    """A piece of text in an input item."""

    bookkeeping = frozenset({"annotations", "logprobs", "parsed"})

    type: Literal["text", "reasoning"] = "text"
    text: str


class InputImage(ImageLink):
    """An image in an input item."""

    type: Literal["input_image"] = "input_image"
    url: str = Field(alias="image_url")


Part = ContentPart | InputImage
Parts = Items[
    Annotated[
        Annotated[ContentPart, Tag("<text>")] | Annotated[InputImage, Tag("<image>")],
        text_or_image("input_image"),
        BeforeValidator(_known_part),
    ]
]


class InputItem(Fields):
    """A message, some reasoning, a call or a call's output. Which fields it needs depends on its type."""

    bookkeeping = frozenset(
        {"status", "phase", "encrypted_content", "parsed_arguments", "caller", "created_by"}
    )

    type: ItemType = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Parts | None = None
    summary: Parts = []
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | Parts | None = None
    tools: Items[Tool] = Field(default=[], max_length=MAX_TOOLS)

    def parts(self, index: int) -> dict[str, str | Part]:
        """What a message or a function's output says. Each part is keyed by the path of its image, if any."""
        field = "output" if self.type in OUTPUTS else "content"
        said = getattr(self, field) or ""
        path = f"input[{index}].{field}"
        if isinstance(said, str):
            return {path: said}
        return {f"{path}[{place}].image_url": part for place, part in enumerate(said)}


class TextFormat(Fields):
    """The format that the answer must have."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    description: str | None = None
    strict: bool | None = None  # Every schema is enforced strictly.
    schema_: dict[str, Any] | None = Field(None, alias="schema")

    def described(self) -> dict[str, Any]:
        own = {"name", "description", "strict", "schema_"} if self.type == "json_schema" else set()
        return self.model_dump(include={"type", *own})


class TextConfig(Fields):
    """The request's `text` object."""

    format: TextFormat = TextFormat(schema=None)
    verbosity: Literal["low", "medium", "high"] = "medium"


class ReasoningConfig(Fields):
    """The request's `reasoning` object."""

    bookkeeping = frozenset({"summary", "generate_summary"})  # Reasoning is given whole.

    effort: Effort | None = None


class ResponsesRequest(GenerationRequest, PromptOptions):
    """The body of a Responses request."""

    unsupported = {
        **UNSUPPORTED,
        **UNSUPPORTED_IN_PROMPTS,
        "conversation": (),
        "prompt": (),
        "context_management": ([],),
        "moderation": (),
        "messages": (),
        "max_tokens": (),
        "reasoning_effort": (),
    }
    bookkeeping = BOOKKEEPING | {"max_tool_calls", "prompt_cache_options", "client_metadata"}

    input: str | Items[Annotated[InputItem, BeforeValidator(_known_item)]] = []
    instructions: str | None = None
    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = Field(default_factory=ReasoningConfig)
    text: TextConfig = Field(default_factory=TextConfig)
    max_output_tokens: TokenCount | None = Field(None, ge=1)
    include: Items[str] = []
    include_reasoning: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    top_logprobs: Int = Field(0, ge=0)
    previous_response_id: str | None = None
    store: bool = True
    background: bool = False
    metadata: dict[str, str] = {}

    def own_json_schema(self) -> tuple[str, JsonSchema] | None:
        given = self.text.format
        if given.type == "text":
            return None
        schema = given.schema_ if given.type == "json_schema" else ANY_OBJECT
        if schema is None:
            raise bad_field("text.format.schema", "is required when the type is json_schema")
        return "text.format.schema", schema

    def image_links(self) -> dict[str, ImageLink]:
        items = [] if isinstance(self.input, str) else self.input
        parts = (pair for index, item in enumerate(items) for pair in item.parts(index).items())
        return {path: part for path, part in parts if isinstance(part, InputImage)}


class _Open(BaseModel):
    """OpenAI's object of that name. Fields that are not declared are attributes too."""

    model_config = ConfigDict(extra="allow")


class OutputText(_Open):
    """A piece of text in an output item."""

    type: Literal["output_text", "reasoning_text"]
    text: str


class OutputItem(_Open):
    """A message, some reasoning or a call in a response."""

    type: Literal["message", "reasoning", "function_call", "custom_tool_call"]
    id: str
    status: Literal["in_progress", "completed", "incomplete"]
    content: list[OutputText] = []
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None


class ResponseUsage(_Open):
    """A response's token counts."""

    input_tokens: int
    output_tokens: int
    total_tokens: int


class Response(_Open):
    """A response, at any stage."""

    id: str
    object: Literal["response"]
    status: Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]
    output: list[OutputItem]
    usage: ResponseUsage | None
    error: dict[str, Any] | None
    seed: int
    template_date: str
    system_fingerprint: str | None
    weight_versions: list[WeightVersionSpan] | None = None

    @property
    def output_text(self) -> str:
        return "".join(part.text for item in self.output if item.type == "message" for part in item.content)


class ResponseEvent(_Open):
    """One event of a response's stream."""

    type: str
    sequence_number: int
    delta: str | None = None
    item: OutputItem | None = None
    response: Response | None = None


class ItemList(BaseModel):
    """A page of a response's input items."""

    object: Literal["list"]
    data: list[dict[str, Any]]
    first_id: str | None
    last_id: str | None
    has_more: bool
