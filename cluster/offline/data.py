"""A Ray Data stage that generates for each row of a data set."""

import datetime
import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa  # type: ignore[import-untyped]

from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.executor.placement import machine_has_gpu, with_device
from seriatim.cluster.offline.on_ray import on_application
from seriatim.cluster.offline.outputs import request_output
from seriatim.cluster.offline.params import SamplingParams, default_params, derived_seed, template_date_for
from seriatim.cluster.offline.prompts import chat_fields, prompt_fields
from seriatim.cluster.offline.session import Session
from seriatim.cluster.offline.start import is_one_rank, start
from seriatim.cluster.protocol.errors import RequestError, bad_field
from seriatim.cluster.protocol.json_text import Json

if TYPE_CHECKING:
    from ray.data import Dataset

_PROMPT_COLUMNS = ("messages", "prompt_token_ids", "prompt")  # A row's first one that is not null counts.
_READ_COLUMNS = (*_PROMPT_COLUMNS, "image", "sampling_params", "seed")
_APPLICATION_WINDOW = 256  # Requests that one batch keeps open at a running application.
# The types are fixed, so that a block whose rows all failed has the others' schema.
_ADDED = pa.schema(
    {
        "choice_index": pa.int64(),
        "generated_text": pa.string(),
        "generated_tokens": pa.list_(pa.int64()),
        "cumulative_logprob": pa.float64(),
        "finish_reason": pa.string(),
        "num_input_tokens": pa.int64(),
        "seed": pa.int64(),
        "system_fingerprint": pa.string(),
        "error": pa.string(),
    }
)


@dataclass(frozen=True)
class Job:
    """All that decides a row's output beside the row. It is settled once, before the rows are split."""

    settings: Settings | None
    app_name: str | None
    sampling: Json
    chat: Json
    seed: int


def generate_dataset(
    dataset: "Dataset",
    model: str | None = None,
    sampling_params: SamplingParams | None = None,
    *,
    app_name: str | None = None,
    concurrency: int = 1,
    batch_size: int = 256,
    seed: int = 0,
    adapter: str | None = None,
    tools: list[dict[str, Any]] | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    template_date: datetime.date | str | None = None,
    **settings: Any,
) -> "Dataset":
    """The data set with a row for each choice, which also has `generated_text` and the like.

    Each of `concurrency` actors holds the `model`, under these settings. With `app_name` they send their rows
    to that running application, whose engines may have any number of ranks.
    """
    from ray.data import ActorPoolStrategy

    if (model is None) == (app_name is None) or (app_name and settings):
        raise ValueError("give either a model and its settings, or the app_name of a running application")
    own = _placed(Settings.model_validate({"model": model, **settings}), concurrency) if model else None
    if own and not is_one_rank(own):
        raise ValueError(
            "an actor holds one rank; deploy a larger model with build_app, and give its app_name"
        )
    if sampling_params is None and own:
        sampling_params = default_params(open_checkpoint(own).defaults)
    chat = {
        "tools": tools,
        "chat_template_kwargs": chat_template_kwargs,
        "template_date": str(template_date or template_date_for(own)),
    }
    sampling = sampling_params.as_fields() if sampling_params else {}
    job = Job(own, app_name, sampling | {"model": adapter}, chat, seed)
    on_gpu = own is not None and own.device == "cuda"
    return dataset.map_batches(
        GenerateRows,
        fn_constructor_args=(job,),
        batch_size=batch_size,
        batch_format="pyarrow",
        # An actor has two batches open, so its engine stays full while one's longest rows finish.
        compute=ActorPoolStrategy(
            size=concurrency, max_concurrent_calls_per_actor=2, enable_true_multi_threading=True
        ),
        num_cpus=own.cpus_per_worker if own else 0.01,
        num_gpus=own.gpus_per_worker if own and on_gpu else 0,
    )


def _placed(settings: Settings, num_actors: int) -> Settings:
    """With one kind of device for all the actors, so that they share a fingerprint, and their threads."""
    import ray

    resources = ray.cluster_resources()
    settings = with_device(settings, resources, machine_has_gpu())
    threads = settings.threads_per_worker or max(1, int(resources.get("CPU", 1)) // num_actors)
    return settings.model_copy(update={"threads_per_worker": threads})


class GenerateRows:
    """One actor of the stage. A bad row gets an `error`, and a failure of the model is left to Ray Data."""

    def __init__(self, job: Job) -> None:
        self._job = job
        if job.settings:
            self._session = start(job.settings)
        else:
            self._session = Session(lambda _: on_application(str(job.app_name)), _APPLICATION_WINDOW)

    def __call__(self, table: pa.Table) -> pa.Table:
        if not set(_PROMPT_COLUMNS) & set(table.column_names):
            raise ValueError(f"the rows need one of the columns {', '.join(_PROMPT_COLUMNS)}")
        if taken := sorted(set(table.column_names) & set(_ADDED.names) - {"seed"}):
            raise ValueError(f"the rows have a column {taken[0]}, which the stage adds; rename it first")
        rows = table.select([name for name in _READ_COLUMNS if name in table.column_names]).to_pylist()
        added: dict[int, list[Json]] = {}

        def requests() -> Iterator[tuple[int, str, Json]]:
            for index, row in enumerate(rows):
                try:
                    yield index, "offline", self._body(_without_nulls(row))
                except RequestError as error:
                    added[index] = _failed(row, error)

        with closing(self._session.answers(requests())) as answers:
            for index, reply in answers:
                if isinstance(reply, RequestError) and reply.status in (404, 429, 503):
                    raise reply  # It says nothing of the row, so the output must not depend on it.
                added[index] = (
                    _failed(rows[index], reply) if isinstance(reply, RequestError) else _rows(reply)
                )
        order = [index for index in range(len(rows)) for _ in added[index]]
        new = pa.Table.from_pylist([row for index in range(len(rows)) for row in added[index]], _ADDED)
        kept = table.drop_columns(["seed"] if "seed" in table.column_names else [])
        result = kept.take(pa.array(order, pa.int64()))
        for name in _ADDED.names:
            result = result.append_column(name, new[name])
        return result

    def _body(self, row: Json) -> Json:
        """A row with no seed gets one from its prompt, which is the same wherever the row lands."""
        if "messages" in row:
            fields, options = chat_fields(row["messages"], None), self._job.chat
        elif given := {name: row[name] for name in _PROMPT_COLUMNS if name in row}:
            images = {"multi_modal_data": {"image": row["image"]}} if "image" in row else {}
            fields, options = prompt_fields(given | images, None), {}
        else:
            raise bad_field("prompt", "is null")
        own = row.get("sampling_params", {})
        if not isinstance(own, Mapping) or own.keys() - SamplingParams.__dataclass_fields__.keys():
            raise bad_field("sampling_params", "must have only the fields of SamplingParams")
        body = {**self._job.sampling, **own, **options, **fields}
        body["seed"] = row.get("seed", body.get("seed"))
        if body["seed"] in (None, -1):
            body["seed"] = derived_seed(
                self._job.seed, json.dumps(fields, sort_keys=True, default=str).encode()
            )
        return body


def _without_nulls(value: Any) -> Any:
    """Arrow gives a row every key that any row of its block has, so those depend on the split."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    value = value.tolist() if hasattr(value, "tolist") and getattr(value, "ndim", 0) < 2 else value
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _failed(row: Json, error: RequestError) -> list[Json]:
    seed = row.get("seed")
    return [{"error": error.message, "seed": int(seed) if isinstance(seed, int | float) else None}]


def _rows(reply: Json) -> list[Json]:
    output = request_output("", reply, None)
    return [
        {
            "choice_index": choice.index,
            "generated_text": choice.text,
            "generated_tokens": choice.token_ids,
            "cumulative_logprob": choice.cumulative_logprob,
            "finish_reason": choice.finish_reason,
            "num_input_tokens": len(output.prompt_token_ids),
            "seed": output.seed,
            "system_fingerprint": output.system_fingerprint,
        }
        for choice in output.outputs
    ]
