import pytest

from seriatim.cluster.cli.bench.client import Timing
from seriatim.cluster.cli.bench.report import as_text, summarise
from seriatim.cluster.cli.target import Target


def test_the_figures_follow_from_the_timings_and_a_failure_adds_no_tokens():
    report = summarise(
        [
            Timing(sent=0, arrivals=[1, 2, 4], ended=4, input_tokens=10, output_tokens=4),
            Timing(sent=1, arrivals=[4], ended=4, input_tokens=5, output_tokens=1),
            Timing(sent=1, ended=5, input_tokens=99, error="HTTP 503"),
        ]
    )
    assert (report["failed"], report["total_tokens_per_s"], report["output_tokens_per_s"]) == (1, 4, 1)
    means = [report[key]["mean"] for key in ("first_token_ms", "between_tokens_ms", "per_token_ms")]
    assert means == [2000, 1500, 1000]
    assert "error: HTTP 503" in as_text(report)


@pytest.mark.parametrize("url", ["localhost:1", "http://localhost:1/", "http://localhost:1/v1/"])
def test_a_url_may_be_written_in_any_usual_way(url):
    assert Target(url).route("models") == "http://localhost:1/v1/models"
