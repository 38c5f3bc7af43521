"""Answers a data set's questions with Ray Data. The output is the same for any number of blocks or actors.

python examples/ray_data.py [--model MODEL] [--blocks N] [--actors N]
"""

import argparse
from typing import Any

from seriatim import SamplingParams, generate_dataset
from seriatim.cluster import local_ray

COUNTRIES = ["France", "Japan", "Kenya", "Peru", "Norway", "Egypt", "Canada", "India"]


def with_question(row: dict[str, Any]) -> dict[str, Any]:
    return row | {"messages": [{"role": "user", "content": f"What is the capital of {row['country']}?"}]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--actors", type=int, default=1)
    arguments = parser.parse_args()

    with local_ray():  # On a cluster of your own, call ray.init() in its place.
        import ray.data

        rows = [{"country": country} for country in COUNTRIES]
        questions = ray.data.from_items(rows, override_num_blocks=arguments.blocks).map(with_question)
        answers = generate_dataset(
            questions,
            arguments.model,
            SamplingParams(temperature=0.7, max_tokens=12),
            concurrency=arguments.actors,
            max_model_len=512,
        )
        # Or answers.write_parquet(...)
        for row in sorted(answers.take_all(), key=lambda row: row["country"]):
            print(f"{row['country']}: {row['generated_text']!r}")


if __name__ == "__main__":
    main()
