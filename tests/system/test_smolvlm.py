"""A published vision model, on photographs that scikit-image's wheel holds."""

import io
from pathlib import Path

import httpx
import openai
import pytest
from huggingface_hub import snapshot_download
from PIL import Image

from tests.support import vision, wheels
from tests.support.in_process import InProcess
from tests.support.on_ray import App
from tests.support.pictures import input_showing, showing
from tests.system import matrix

pytestmark = pytest.mark.long
QUESTION = "What is in this picture?"
ONE_TILE = {"do_image_splitting": False}
SETTINGS = {"max_model_len": 512, "mm_processor_kwargs": ONE_TILE}


def photo(name):
    return wheels.file_in("scikit_image", f"data/{name}")


def probes():
    common = {"logprobs": True, "top_logprobs": 2, "max_tokens": 12, "seed": 5, "template_date": "2030-01-02"}
    return [
        {**common, "messages": showing(photo("chelsea.png"), QUESTION), "temperature": 0},
        {**common, "messages": showing(photo("rocket.jpg"), QUESTION), "n": 2},
    ]


@pytest.fixture(scope="module")
def smolvlm():
    return Path(snapshot_download(vision.SMOLVLM, allow_patterns=["*.json", "model.safetensors"]))


@pytest.fixture(scope="module")
def expected(smolvlm):
    plain = InProcess(smolvlm, **SETTINGS, **matrix.PLAIN)
    return list(map(plain.ask, probes()))


def check_every_way(client, expected):
    cold = client.ask_together([*matrix.CROWD[:2], *probes(), *matrix.CROWD[2:4]], stream=True)[2:-2]
    warm = list(map(client.ask, probes()))
    assert warm[1]["usage"]["prompt_tokens_details"]["cached_tokens"] > 64
    assert (
        list(map(matrix.essence, cold))
        == list(map(matrix.essence, warm))
        == list(map(matrix.essence, expected))
    )


def test_it_joins_the_matrix(smolvlm, expected):
    assert "cat" in expected[0]["choices"][0]["message"]["content"]
    check_every_way(InProcess(smolvlm, **SETTINGS, max_num_batched_tokens=37, block_size=5), expected)


@pytest.mark.parametrize(
    ("dtype", "options", "limit"),
    [
        ("float32", ONE_TILE, 1e-4),
        ("float32", {"size": {"longest_edge": 1024}}, 1e-4),
        ("bfloat16", ONE_TILE, 0.022),
    ],
    ids=str,
)
def test_it_agrees_with_transformers(smolvlm, dtype, options, limit):
    api = InProcess(smolvlm, dtype=dtype, max_model_len=512)
    data = photo("coffee.png")
    parts = [Image.open(io.BytesIO(data)), QUESTION]
    found = vision.errors(api, smolvlm, parts, showing(data, QUESTION), options).mean()
    print(f"mean error {found:.6f}")
    assert found < limit


@pytest.mark.parametrize("ranks", [1, 3])
def test_it_describes_pictures_through_the_openai_client(cluster, expected, ranks):
    with App(cluster, "smolvlm", vision.SMOLVLM, tensor_parallel_size=ranks, **SETTINGS) as app:
        check_every_way(app, expected)
        client = openai.OpenAI(
            base_url=f"{app.url}/v1", api_key="unused", http_client=httpx.Client(trust_env=False)
        )
        for name, word in [
            ("astronaut.png", "astronaut"),
            ("camera.png", "camera"),
            ("rocket.jpg", "rocket"),
        ]:
            given = {"model": "tiny", "temperature": 0}
            chat = client.chat.completions.create(
                messages=showing(photo(name), QUESTION), max_tokens=24, **given
            )
            response = client.responses.create(
                input=input_showing(photo(name), QUESTION), max_output_tokens=24, **given
            )
            assert word in response.output_text == chat.choices[0].message.content
