"""What an image costs, to its own request and to another stream, and what n choices cost in prefill.

python benchmarks/rollouts.py [--rounds N]
"""

import argparse
import base64
import io
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import numpy as np
from PIL import Image

from serving import server

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}
_STREAM_TOKENS = 100
_PROMPT_TOKENS = 1024
_draw = np.random.default_rng(0)


def _new_image(options: dict[str, Any]) -> dict[str, Any]:
    noise = Image.fromarray(_draw.integers(0, 256, (64, 64, 3), dtype=np.uint8))
    noise.resize((1024, 1024)).save(file := io.BytesIO(), "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    return {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": 1,
        "mm_processor_kwargs": options,
    }


def _round(client: httpx.Client) -> dict[str, tuple[float, float]]:
    """Pairs of times in seconds: the case, and what it is compared with."""

    def seconds(route: str, body: dict[str, Any]) -> float:
        started = time.perf_counter()
        client.post(route, json=body).raise_for_status()
        return time.perf_counter() - started

    def chat(body: dict[str, Any]) -> float:
        return seconds("/v1/chat/completions", body)

    def generate(length: int, **params: Any) -> float:
        prompt = _draw.integers(100, 40_000, length).tolist()
        return seconds("/inference/v1/generate", {"token_ids": prompt, "sampling_params": params})

    def stream() -> float:
        return generate(4, max_tokens=_STREAM_TOKENS, ignore_eos=True)

    one = _new_image(ONE_TILE)
    cold = chat(one)
    warm = chat(one)
    alone = stream()
    with ThreadPoolExecutor(1) as pool:
        encoding = pool.submit(chat, _new_image(ONE_TILE))
        beside = stream()
        while not encoding.done():
            stream()
    return {
        "First token of a new image in 1 tile, against the same again": (cold, warm),
        f"{_STREAM_TOKENS} tokens while an image is encoded, against alone": (beside, alone),
        "A new image in 1 tile beside unbroken streams, against alone": (encoding.result(), cold),
        f"First tokens of a new {_PROMPT_TOKENS:,}-token prompt with n = 8, against n = 1": (
            generate(_PROMPT_TOKENS, max_tokens=1, n=8),
            generate(_PROMPT_TOKENS, max_tokens=1),
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with server(MODEL, []) as (url, _), httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
        client.post("/v1/chat/completions", json=_new_image(ONE_TILE)).raise_for_status()
        rounds = [_round(client) for _ in range(arguments.rounds)]
    print("| Case | Seconds | Against | Ratio (range) |\n|---|---|---|---|")
    for name in rounds[0]:
        pairs = [each[name] for each in rounds]
        own, other = map(statistics.median, zip(*pairs, strict=True))
        ratios = [a / b for a, b in pairs]
        ratio = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {own:.2f} | {other:.2f} | {ratio} |")


if __name__ == "__main__":
    main()
