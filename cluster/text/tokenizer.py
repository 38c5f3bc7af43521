"""A model's tokenizer and chat template."""

from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

from seriatim.cluster.text import tiktoken_file
from seriatim.cluster.text.control_tokens import ControlTokens
from seriatim.cluster.text.template import ChatTemplate, read_template
from seriatim.cluster.text.vocabulary import read_vocabulary
from seriatim.workers.config.fingerprint import fingerprint_of
from seriatim.workers.config.source import ModelSource, read_json
from seriatim.workers.errors import StartupError

_SETTINGS_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_OLDER_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt", tiktoken_file.FILE)


def fetch_tokenizer(source: ModelSource) -> Path:
    """The folder that holds the tokenizer's files, after downloading them if need be."""
    for file in ("config.json", *_SETTINGS_FILES):
        source.find(file)
    if path := source.find("tokenizer.json"):
        return path.parent
    if older := [path for file in _OLDER_VOCABULARY_FILES if (path := source.find(file))]:
        return older[0].parent
    raise StartupError(f"{source.name!r} has no tokenizer.json; name another tokenizer with --tokenizer")


def check_tokenizer(folder: Path) -> None:
    """Names a broken file at once. Loading it through transformers takes seconds, and names none."""
    import tokenizers

    for path in (folder / file for file in ("tokenizer.json", "vocab.json", *_SETTINGS_FILES)):
        if path.suffix == ".json" and path.is_file():
            read_json(path)
    if (path := folder / "tokenizer.json").is_file():
        try:
            tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:
            raise StartupError(f"cannot read {path} as a tokenizer: {error}") from None


class Tokenizer:
    """Encodes text, and holds the model's vocabulary and templates."""

    def __init__(
        self, source: ModelSource, chat_template: str | None = None, has_processor: bool = False
    ) -> None:
        from transformers import AutoTokenizer

        folder = fetch_tokenizer(source)
        try:
            if (folder / tiktoken_file.FILE).is_file() and not (folder / "tokenizer.json").is_file():
                loaded = tiktoken_file.load_tiktoken(folder)
            else:
                loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = loaded.backend_tokenizer
        except Exception as error:
            check_tokenizer(folder)
            raise StartupError(f"cannot load the tokenizer of {source.name!r}: {error}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocabulary = read_vocabulary(self._backend)
        # The special tokens, and any other added ones that match a regex.
        self.control_tokens = cache(partial(ControlTokens, self._backend, loaded.unk_token_id))
        self.added_tokens = {
            token.content: i for i, token in self._backend.get_added_tokens_decoder().items()
        }
        self.eos_token_id: int | None = loaded.eos_token_id

        template = read_template(chat_template) if chat_template else loaded.chat_template
        if has_processor and not chat_template and (path := source.find("chat_template.json")):
            template = read_json(path).get("chat_template", template)  # The one that knows of images.
        by_name = template if isinstance(template, dict) else {"default": template}
        template = by_name.get("default")
        for_tools = by_name.get("tool_use")
        self.template = ChatTemplate(template, loaded.special_tokens_map) if template else None
        # Hermes keeps a second template for conversations with tools.
        self.tool_template = (
            ChatTemplate(for_tools, loaded.special_tokens_map) if for_tools else self.template
        )
        self.digest = fingerprint_of(
            libraries={name: version(name) for name in ("tokenizers", "transformers", "jinja2")},
            tokenizer=self._backend.to_str(),
            template=template,
            tool_template=for_tools,
            special_tokens=sorted((name, str(token)) for name, token in loaded.special_tokens_map.items()),
        )

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch calls release the interpreter's lock, so a long prompt stalls no stream.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """The character at which each token starts."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        starts = []
        end = 0
        for start, stop in encoding.offsets:
            # Some tokenizers leave a token's leading space out of its span, and an added token has none.
            starts.append(min(start, end) if stop > start else end)
            end = max(end, stop)
        return starts

    def encode_rendered(self, rendered: str, add_special_tokens: bool, control: ControlTokens) -> list[int]:
        """A template's output, in which `control.hide` may have left placeholders."""
        if control.holds_hidden(rendered):
            return control.encode(rendered, add_special_tokens)
        return self.encode(rendered, add_special_tokens)

    def spelling(self, token: int) -> str:
        return str(self._backend.id_to_token(token))
