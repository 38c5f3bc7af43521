"""The JSON Schema of the chart's `settings`, made from `Settings`. `make schema` writes it into the chart."""

import json
import sys
from pathlib import Path
from typing import Any

from seriatim.cluster.config.settings import Settings

# The chart has values of its own for these.
CHARTS_OWN = frozenset(
    {"model", "device", "tensor_parallel_size", "data_parallel_size", "autoscaling_config", "api_key"}
    | {"max_replicas_per_node", "shutdown_timeout", "gpus_per_worker", "ingress_on_head"}
    | {"pipeline_parallel_size"}
)
_DECIMAL = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def _as_helm_gives(schema: Any, definitions: dict[str, Any]) -> Any:
    """With no references or prose. `--set` passes a fraction as a string, so a number may be one."""
    if isinstance(schema, list):
        return [_as_helm_gives(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _as_helm_gives(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    plain = {
        key: _as_helm_gives(value, definitions)
        for key, value in schema.items()
        if key not in ("title", "description", "default")
    }
    return (
        plain | {"type": ["number", "string"], "pattern": _DECIMAL}
        if plain.get("type") == "number"
        else plain
    )


def settings_schema() -> dict[str, Any]:
    whole = Settings.model_json_schema()
    properties = {
        name: _as_helm_gives(schema, whole["$defs"])
        for name, schema in sorted(whole["properties"].items())
        if name not in CHARTS_OWN
    }
    return {"type": "object", "additionalProperties": False, "properties": properties}


def with_settings(chart_schema: str) -> str:
    """The text of values.schema.json, with a line for each setting in place of those that it had."""
    before, opener, rest = chart_schema.partition('    "settings": {\n')
    after = rest[rest.index("\n    },\n") :]
    lines = [
        f'        "{name}": {json.dumps(each)}' for name, each in settings_schema()["properties"].items()
    ]
    head = '      "type": "object",\n      "additionalProperties": false,\n      "properties": {\n'
    return before + opener + head + ",\n".join(lines) + "\n      }" + after


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_settings(path.read_text()))
