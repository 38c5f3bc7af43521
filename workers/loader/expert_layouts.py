"""The table of ways in which checkpoints store their experts."""

from seriatim.workers.loader.experts import GptOssExperts, GraniteExperts, QwenExperts, StoredExperts

LAYOUTS: dict[str, type[StoredExperts]] = {
    "gpt-oss": GptOssExperts,
    "granite": GraniteExperts,
    "qwen": QwenExperts,
}
