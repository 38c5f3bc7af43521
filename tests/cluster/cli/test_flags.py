import re
import subprocess
from dataclasses import astuple

import pytest
from pydantic import ValidationError

from seriatim.cluster import ChatRequest, CompletionRequest, ResponsesRequest, Settings, build_app
from seriatim.cluster.cli import main
from seriatim.cluster.cli.serve import flags
from seriatim.cluster.config.settings import flag_of
from seriatim.workers.errors import StartupError
from tests.support.on_ray import BIN, ROOT


def parse(line):
    return main.parse(["serve", *line.split()])


def settings(line):
    return flags.read_settings(parse(line))


def test_flags_have_vllms_meanings():
    line = (
        "org/m -tp 2 --max_model_len=4K --max-num-batched-tokens 4k --kv-cache-memory-bytes 1.5G "
        "--dtype half --no-async-scheduling --no-enable-prefix-caching --served-model-name a_b c "
        '--hf-overrides {"x_y":1}'
    )
    assert settings(line) == Settings(
        model="org/m",
        tensor_parallel_size=2,
        max_model_len=4096,
        max_num_batched_tokens=4000,
        kv_cache_memory_bytes=3 << 29,
        dtype="float16",
        async_scheduling=False,
        enable_prefix_caching=False,
        served_model_name=["a_b", "c"],
        hf_overrides={"x_y": 1},
    )


@pytest.mark.parametrize("limit", ['{"image":3,"video":0}', "image=3,video=0", '{"image":{"count":3}}'])
def test_the_flags_for_images(limit):
    read = settings(f"org/m --limit-mm-per-prompt {limit} --allowed-media-domains Cdn.example ::1")
    assert (read.max_images, read.allowed_media_domains) == (3, ("cdn.example", "::1"))


@pytest.mark.parametrize("host", ["https://cdn.example", "cdn.example:443", "*"])
def test_a_media_domain_is_a_bare_host(host):
    with pytest.raises(StartupError, match="no scheme, port or wildcard"):
        settings(f"org/m --allowed-media-domains {host}")


def test_defaults():
    arguments = parse("--model org/m")
    assert (arguments.host, arguments.port) == ("127.0.0.1", 8000)
    assert flags.read_settings(arguments) == Settings(model="org/m", served_model_name="org/m")


@pytest.mark.parametrize(("given", "read"), [("auto", "auto"), ("-1", "auto"), ("2K", 2048), ("300", 300)])
def test_the_longest_sequence_may_be_left_to_the_cache(given, read):
    assert settings(f"org/m --max-model-len {given}").max_model_len == read


def test_a_relative_folder_is_anchored_and_keeps_its_name(tmp_path, monkeypatch):
    (tmp_path / "m").mkdir()
    monkeypatch.chdir(tmp_path)
    assert (settings("./m").model, settings("./m").model_names) == (str(tmp_path / "m"), ("./m",))


def test_idle_vllm_flags_give_a_notice():
    arguments = parse("--trust-remote-code org/m --swap-space 4 --load-format auto")
    assert [notice.split()[0] for notice in arguments.notices] == [
        "--trust-remote-code",
        "--swap-space",
        "--load-format",
    ]
    assert flags.read_settings(arguments) == settings("org/m")


@pytest.mark.parametrize(
    ("flag", "problem", "remedy"),
    [
        ("--lora-dtype float16", "not supported: --lora-dtype float16", "the model's dtype"),
        ("-dcp 2", "not supported: --decode-context-parallel-size 2", "--tensor-parallel-size"),
        ("-dpl 4 --headless", "--data-parallel-size-local, --headless", "--address"),
        ("--max-model-length 5", "unsupported: --max-model-length", "Did you mean --max-model-len?"),
        ("--frobnicate", "unsupported: --frobnicate", "Leave it out"),
        ("--port eighty", "--port: invalid int value", "serve --help"),
        ("--enforce-eager true", "unexpected argument true", "takes no value"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_in_two_lines(capsys, flag, problem, remedy):
    assert main.main(["serve", "org/m", *flag.split()]) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert problem in first
    assert remedy in second


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--ssl-keyfile key", "need --ssl-certfile"),
        ("--ssl-certfile /nowhere.pem", "cannot set up TLS from /nowhere.pem"),
        ("--ssl-certfile a --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("--address 127.0.0.1", "HOST:PORT"),
    ],
)
def test_a_start_that_cannot_work_is_refused_by_name(flag, message):
    result = subprocess.run(
        [BIN / "seriatim", "serve", "org/m", *flag.split()], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert message in result.stderr


def test_a_recipes_script_starts():
    arguments = parse(
        'org/m -O3 -O 2 -cc {"level":3} -cc.pass_config.fuse=true --compilation_config.mode 3 '
        "--max-cudagraph-capture-size 2048 --cudagraph-capture-sizes 1 2 4 --stream-interval 20 "
        "--no-enable-flashinfer-autotune --log-level WARNING --language-model-only "
        "--speculative-config.method ngram -sc.num_speculative_tokens=4 --limit-mm-per-prompt.video 0 "
        '--default-chat-template-kwargs {"enable_thinking":false} --default-chat-template-kwargs.a.b_c x.y '
        "--override-generation-config.temperature 0.5 --hf-overrides.architectures+ A,B "
        '--allowed-origins ["https://App.example/"] --allowed-methods GET POST'
    )
    assert flags.read_settings(arguments) == Settings(
        model="org/m",
        served_model_name="org/m",
        log_level="warning",
        language_model_only=True,
        speculative_config={"method": "ngram", "num_speculative_tokens": 4},
        default_chat_template_kwargs={"enable_thinking": False, "a": {"b_c": "x.y"}},
        override_generation_config={"temperature": 0.5},
        hf_overrides={"architectures": ["A", "B"]},
        allowed_origins=["https://app.example"],
        allowed_methods=["GET", "POST"],
    )
    assert {notice.split()[0] for notice in arguments.notices} == {
        "--optimization-level",
        "--compilation-config",
        "--max-cudagraph-capture-size",
        "--cudagraph-capture-sizes",
        "--stream-interval",
        "--no-enable-flashinfer-autotune",
    }


@pytest.mark.parametrize("config", ['{"method":"medusa","model":"a/b"}', '{"method":"qwen3_mtp"}'])
def test_a_draft_model_gets_a_notice_since_it_changes_no_result(config):
    arguments = parse(f"org/m --speculative-config {config}")
    assert flags.read_settings(arguments) == settings("org/m")
    assert arguments.notices[0].startswith("--speculative-config has no effect")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_flags_and_the_command_line_wins(tmp_path, encoding):
    lines = [
        "model: org/other",
        "port: 9000",
        "tensor_parallel_size: 4",
        "served-model-name: [1.10, two]",
        "revision: 0123",
        "template-date: 2030-01-31",
        "enable-prefix-caching: false",
        "no-async-scheduling: true",
        "trust-remote-code: false",
        "max-model-len: -1",
        "tokenizer:",
        "speculative-config: {method: ngram, num_speculative_tokens: 3}",
    ]
    (path := tmp_path / "serve.yaml").write_text("\r\n".join(lines), encoding)
    arguments = parse(f"org/m -tp 2 --config {path} -sc.prompt_lookup_min 2")
    assert arguments.port == 9000
    assert flags.read_settings(arguments) == Settings(
        model="org/m",
        tensor_parallel_size=2,
        served_model_name=["1.10", "two"],
        revision="0123",
        template_date="2030-01-31",
        enable_prefix_caching=False,
        async_scheduling=False,
        max_model_len="auto",
        speculative_config={"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 2},
    )
    assert settings(f"--config={path}").model == "org/other"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("api-key: s3cret: x", "line 1: mapping values are not allowed here$"),
        ("- port", "must map flags' names"),
        ("applications: []", "is a Serve config"),
        ("max-model-length: 5", "Did you mean --max-model-len"),
        ("frobnicate: false", "unsupported: --frobnicate"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, text, message):
    (path := tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(StartupError, match=message):
        parse(f"org/m --config {path}")


@pytest.mark.parametrize("flag", ["--dtype int8", "--block-size 0", "--max-model-len 4x", "--hf-overrides {"])
def test_a_bad_value_names_its_flag(flag):
    with pytest.raises(StartupError, match=f"^{flag.split()[0]} "):
        settings(f"org/m {flag}")


def test_replicas_take_vllms_spellings_and_serves_keys():
    read = settings('org/m -dp 2 -asc 3 --autoscaling-config {"max_replicas":5}')
    assert (read.min_engines, read.max_engines, read.api_server_count) == (2, 5, 3)
    for config, said in [("{}", "max_replicas: Field required"), ('{"max_replicas":1}', "is below")]:
        with pytest.raises(StartupError, match=said):
            settings(f"org/m -dp 2 --autoscaling-config {config}")


def test_speculation_takes_vllms_keys():
    def resolved(config):
        return astuple(settings(f"org/m --speculative-config {config}").speculative_config.resolved)[:4]

    assert resolved("{}") == ("ngram", 7, 3, 8)
    assert resolved('{"method":"ngram","num_speculative_tokens":5,"prompt_lookup_max":2}') == (
        "ngram",
        5,
        2,
        2,
    )
    assert resolved('{"model":"[ngram]","prompt_lookup_min":9}') == ("ngram", 7, 9, 9)
    for config, said in [
        ('{"method":"ngarm"}', "the methods are ngram, draft_model, eagle3"),
        ('{"method":"eagle3"}', "eagle3 needs a model"),
        ('{"method":"ngram","model":"org/small"}', "no draft model"),
        ('{"prompt_lookup_min":4,"prompt_lookup_max":3}', "is above"),
        ('{"num_speculative_tokens":0}', "num_speculative_tokens: Input should be greater"),
        ('{"lookup":1}', "lookup: Extra inputs"),
    ]:
        with pytest.raises(StartupError, match=f"^--speculative-config .*{said}"):
            resolved(config)


def test_a_key_comes_from_the_flag_or_else_the_environment_and_a_bad_one_is_not_echoed(monkeypatch):
    def keys(line):
        return [key.get_secret_value() for key in settings(line).api_key]

    monkeypatch.setenv("VLLM_API_KEY", "outer")
    assert (keys("org/m"), keys("org/m --api-key a b")) == (["outer"], ["a", "b"])
    with pytest.raises(StartupError, match=r"^--api-key: must be printable"):
        settings("org/m --api-key geheim-ü")


def test_a_misspelt_config_key_is_named():
    with pytest.raises(ValidationError, match="'tensor_paralel_size'; did you mean 'tensor_parallel_size'"):
        build_app({"model": "org/m", "tensor_paralel_size": 2})


def test_the_reference_lists_every_setting_as_it_is_declared():
    reference = (ROOT / "docs" / "settings.md").read_text()
    for name, field in Settings.model_fields.items():
        default = field.default if isinstance(field.default, str | float | int) else ""
        assert f"| `{name}` | {str(default).lower()} | {field.description} |" in reference


def test_the_comparison_with_vllm_is_true_of_our_flags_and_fields():
    page = (ROOT / "docs" / "from-vllm.md").read_text()

    def named(start):
        return set(re.findall(r"`([\w.-]+)[` ]", page[page.index(start) :].partition("\n\n")[0]))

    assert named("**Accepted with a notice") <= set(flags.IDLE_FLAGS)
    assert named("**Accepted at the values") == set(flags.IDLE_VALUES)
    ours = set(map(flag_of, vars(parse("org/m"))))
    assert named("**The same:** `--") <= ours
    kinds = (ChatRequest, CompletionRequest, ResponsesRequest)
    assert named("**The same:** `messages`") <= {name for kind in kinds for name in kind.model_fields}
    refused, idle = (
        {name for kind in kinds for name in getattr(kind, a)} for a in ("unsupported", "bookkeeping")
    )
    assert named("**Absent, and refused") <= refused and named("**Accepted with no effect") <= idle
    assert not named("**Absent, and ignored") & (refused | idle)
