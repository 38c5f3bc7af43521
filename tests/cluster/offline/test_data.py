"""The Ray Data stage, whose output may not depend on how its rows are split."""

import subprocess
import sys

import pyarrow as pa
import pytest

from seriatim import SamplingParams, generate_dataset
from seriatim.cluster import Settings
from seriatim.cluster.offline.data import GenerateRows, Job
from tests.support.client import user
from tests.support.on_ray import ROOT, App, users_environment

PARAMS = SamplingParams(max_tokens=8, logprobs=0)
DATE = "2030-01-02"
GIVEN = [
    {"prompt": "The tide"},
    {"prompt": "The tide", "seed": 5},
    {"prompt": "The moon", "sampling_params": {"n": 2, "temperature": 1}},
    {"prompt": "The sea", "sampling_params": {"top_k": 3, "temperature": 0.5}},
    {"messages": user("Go.")},
    {"messages": [{"role": "user", "content": "Go.", "name": "Ada"}]},
    {"prompt_token_ids": [5, 6, 7]},
    {"prompt": "x" * 600, "seed": 6},
    {},
    {"prompt": "The tide"},
]
COLUMNS = dict.fromkeys(key for row in GIVEN for key in row)
ROWS = [{"row": index, **COLUMNS, **row} for index, row in enumerate(GIVEN)]


def added(rows):
    """Floats compare as text, which keeps every bit."""
    kept = ({key: value for key, value in row.items() if key == "seed" or key not in COLUMNS} for row in rows)
    return sorted(map(repr, kept))


@pytest.fixture(scope="module")
def stage(tiny, small):
    own = GenerateRows(
        Job(Settings(model=str(tiny), **small), None, PARAMS.as_fields(), {"template_date": DATE}, 0)
    )
    yield lambda rows: own(pa.Table.from_pylist(rows)).to_pylist()
    own._session.close()


def test_a_rows_output_is_the_same_in_any_block(stage):
    expected = added(stage(ROWS))
    assert len(expected) == len(ROWS) + 1
    for size in (1, 3):
        backwards = ROWS[::-1]
        blocks = [backwards[start : start + size] for start in range(0, len(ROWS), size)]
        assert added(row for block in blocks for row in stage(block)) == expected


def test_a_row_gets_the_servers_text_and_a_bad_one_fails_alone(stage, api):
    for row in stage(ROWS):
        given = dict(GIVEN[row["row"]])
        if row["row"] in (7, 8):
            assert (row["generated_text"], row["error"][:7], row["seed"]) == (
                None,
                "prompt:",
                given.get("seed"),
            )
            continue
        assert row["seed"] == given.get("seed", row["seed"])
        given |= given.pop("sampling_params", {})
        given |= {"prompt": given.pop("prompt_token_ids")} if "prompt_token_ids" in given else {}
        reply = api.ask({**given, "seed": row["seed"], "max_tokens": 8, "return_token_ids": True})
        assert row["generated_tokens"] == reply["choices"][row["choice_index"]]["token_ids"]
        assert row["error"] is None


def test_no_column_is_overwritten(stage):
    with pytest.raises(ValueError, match="have a column error"):
        stage([{"prompt": "a", "error": "mine"}])


@pytest.mark.long
def test_on_ray_data_with_its_own_actors_or_a_running_application(cluster, stage, tiny, small):
    import ray.data

    def run(num_blocks, *model, **options):
        rows = ray.data.from_arrow(pa.Table.from_pylist(ROWS)).repartition(num_blocks)
        return added(
            generate_dataset(rows, *model, sampling_params=PARAMS, template_date=DATE, **options).take_all()
        )

    expected = added(stage(ROWS))
    assert run(5, str(tiny), concurrency=2, batch_size=2, **small) == expected
    with App(cluster, "rows", tiny, max_model_len=512, tensor_parallel_size=2):
        assert run(2, app_name="rows") == expected


@pytest.mark.long
def test_the_example_runs(tiny):
    command = [sys.executable, ROOT / "examples" / "ray_data.py", "--model", tiny]
    done = subprocess.run(command, capture_output=True, text=True, env=users_environment())
    assert done.returncode == 0, done.stderr
    assert "Norway: " in done.stdout
