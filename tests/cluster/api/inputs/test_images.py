import base64
import json
import pickle
import struct
import zlib

import pytest
from PIL import Image

from seriatim.cluster.api.inputs.parsing import MAX_BODY_BYTES
from seriatim.cluster.media.urls import MAX_IMAGE_BYTES
from tests.support import checkpoints
from tests.support.client import user
from tests.support.dialects import PING, tools
from tests.support.in_process import InProcess, ScriptedSource
from tests.support.pictures import data_url, input_showing, link, picture, saved, showing
from tests.support.vision import IMAGE_TOKEN
from tests.system.matrix import essence

FIRST = "messages[0].content[0].image_url.url"
ASK = {"seed": 1, "max_tokens": 6, "logprobs": True}


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def prompt_of(api, messages, **fields):
    return api.model.vocabulary.decode(
        api.post({"messages": messages, **fields}, "/tokenize").json()["tokens"]
    )[0]


def claiming(width, height):
    """A small PNG whose header says that it is this large."""
    data = saved(picture())
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("family", ["qwen2.5-vl", "idefics3"])
def test_two_images_under_the_same_text_share_only_what_comes_before_them(seeing, family):
    api = seeing(family)
    one = picture(10)
    (other := one.copy()).putpixel((3, 3), (0, 0, 0))
    lead = "These words come before the picture, and take more than two blocks."
    bodies = [
        {**ASK, "messages": showing(lead, image, "And these come after it, at some length.")}
        for image in (one, other)
    ]
    rendered = list(map(api.render, bodies))
    assert rendered[0]["token_ids"] == rendered[1]["token_ids"]
    first, second, again = map(api.ask, [*bodies, bodies[0]])
    offset = rendered[0]["features"]["mm_placeholders"]["image"][0]["offset"]
    assert cached(second) == offset // 16 * 16 > 0
    assert cached(again) == (len(rendered[0]["token_ids"]) - 1) // 16 * 16 > offset
    assert essence(again) == essence(first) != essence(second)


def test_a_false_hash_plants_nothing(seeing):
    api = seeing()
    bodies = [{**ASK, "messages": showing(picture(seed), "What is this?")} for seed in (20, 21)]
    victim, planted = map(api.render, bodies)
    forged = api.ask(
        planted | {"features": planted["features"] | {"mm_hashes": victim["features"]["mm_hashes"]}}
    )
    reply = api.ask(victim)
    assert cached(reply) == 0
    assert essence(forged) == essence(api.ask(planted)) != essence(reply)


def test_a_salt_and_the_options_are_part_of_an_images_key(seeing):
    def key(**fields):
        return seeing().render({"messages": showing(picture()), **fields})["features"]["mm_hashes"]["image"]

    smaller = key(mm_processor_kwargs={"max_pixels": 300})
    assert key() != key(cache_salt="s") != smaller != key()
    assert smaller == key(mm_processor_kwargs={"size": {"longest_edge": 300}, "fps": 2})


def test_a_format_or_a_turn_changes_nothing_once_the_pixels_are_the_same(seeing):
    (exif := Image.Exif())[0x112] = 6
    image = picture()
    wrapped = data_url(image)[:22] + "\n".join(data_url(image)[22:].rstrip("=")).replace("+", "%2B")
    files = [image, saved(image, "WEBP", lossless=True), image.convert("RGBA"), link(wrapped)]
    files += [saved(image.rotate(90, expand=True), exif=exif), {"image_url": data_url(image)}]
    assert len({essence(seeing().ask({**ASK, "messages": showing(file)})) for file in files}) == 1


def test_a_response_sees_what_chat_sees_and_keeps_it_for_the_next(seeing):
    api = seeing()
    common = {"seed": 1, "max_output_tokens": 8}
    first = api.ask({**common, "input": input_showing(picture(), "What?")})
    second = api.ask({**common, "input": "And now?", "previous_response_id": first["id"]})
    messages = showing(picture(), "What?")
    for response in (first, second):
        chat = api.ask({"seed": 1, "max_tokens": 8, "messages": messages})
        assert response["output"][0]["content"][0]["text"] == chat["choices"][0]["message"]["content"]
        assert response["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]
        messages = [*messages, chat["choices"][0]["message"], *user("And now?")]


def test_a_functions_output_may_be_an_image(seeing):
    call = {"type": "function_call", "call_id": "c", "name": "ping", "arguments": "{}"}
    output = {
        "type": "function_call_output",
        "call_id": "c",
        "output": input_showing(picture(), "x")[0]["content"],
    }
    counts = [
        seeing().ask({"input": [call, each], "max_output_tokens": 1})["usage"]["input_tokens"]
        for each in (output, output | {"output": "x"})
    ]
    assert counts[0] - counts[1] == 4 * 5 + 2


def test_a_message_that_spells_an_image_token_stays_text(seeing):
    tokens = seeing().render({"messages": showing("<|image_pad|>", picture(0, 16, 16))})["token_ids"]
    assert tokens.count(IMAGE_TOKEN) == 4


def test_any_template_gets_content_in_the_form_that_it_takes(checkpoint, seeing):
    messages = [{"role": "system", "content": "Be brief."}, *showing("a", "b", picture(0, 8, 8), "c")]
    fields = {"tools": tools(PING), "tool_choice": "required"}
    plain = InProcess(checkpoint("idefics3"), ScriptedSource(), chat_template=checkpoints.TEMPLATE)
    prompt = prompt_of(plain, messages, **fields)
    assert prompt == prompt_of(seeing("idefics3"), messages, **fields)
    assert "Be brief.\n\nYou can call" in prompt and "user\na\nb<fake_token_around_image>" in prompt

    blind = InProcess(checkpoint("idefics3"), ScriptedSource(), chat_template="{{ messages[0].role }}")
    assert "hold 1 image(s), but the chat template made 0" in blind.refusal({"messages": messages})["message"]


def test_truncation_keeps_an_image_whole_or_leaves_it_out(seeing):
    api = seeing()
    body = {**ASK, "messages": showing(picture(0), "and", picture(1))}
    whole = api.render(body)
    _, second = whole["features"]["mm_placeholders"]["image"]
    keep = len(whole["token_ids"]) - second["offset"]
    cut = api.render({**body, "truncate_prompt_tokens": keep})["features"]
    assert cut["mm_placeholders"]["image"] == [second | {"offset": 0}]
    assert cut["kwargs_data"]["image"] == whole["features"]["kwargs_data"]["image"][1:]
    assert "would cut through" in api.refusal({**body, "truncate_prompt_tokens": keep - 1})["message"]


def test_the_largest_image_renders_to_a_body_that_generate_takes(seeing):
    small = saved(picture())
    largest = small + bytes(MAX_IMAGE_BYTES - len(small))
    rendered = seeing().render({**ASK, "messages": showing(largest)})
    assert len(json.dumps(rendered)) < MAX_BODY_BYTES - (5 << 20)
    assert (
        seeing().ask(rendered)["choices"]
        == seeing().ask(seeing().render({**ASK, "messages": showing(small)}))["choices"]
    )
    error = seeing().refusal({"messages": showing(largest, small)})
    assert (
        error["param"] == FIRST.replace("content[0]", "content[1]") and "past the limit" in error["message"]
    )


@pytest.mark.parametrize(
    ("parts", "options", "param", "said"),
    [
        ([link("file:///etc/hostname")], {}, FIRST, "files are never read"),
        ([link("/etc/hostname")], {}, FIRST, "files are never read"),
        ([link("http://127.0.0.1/a.png")], {}, FIRST, "--allowed-media-domains"),
        ([link("data:image/png,abc")], {}, FIRST, "must have the form"),
        ([link("data:image/png;base64,ab*é")], {}, FIRST, "not valid base64"),
        ([b""], {}, FIRST, "is not a PNG"),
        ([saved(picture(), "TIFF")], {}, FIRST, "is not a PNG"),
        ([claiming(9000, 8000)], {}, FIRST, "limit of 67108864 pixels"),
        ([claiming(10**5, 10**5)], {}, FIRST, "limit of 67108864 pixels"),
        ([claiming(67_000_000, 1)], {}, FIRST, "65536 on a side"),
        ([picture()], {"min_pixels": 5000}, "mm_processor_kwargs", "is more than max_pixels"),
        ([picture(0, 402, 2)], {}, FIRST, "over 200 times"),
        ([picture()], {"min_pixels": 10**6, "max_pixels": 10**6}, FIRST, "the context has 512"),
        ([picture()], {"min_pixels": 2**30, "max_pixels": 2**30}, FIRST, "would be resized"),
        ([picture()], {"max_pixels": 0}, "mm_processor_kwargs", "whole number"),
        ([picture()], {"size": 9}, "mm_processor_kwargs", "must be an object"),
        ([picture()], {"do_normalize": False}, "mm_processor_kwargs", "is not supported"),
        ([picture()] * 33, {}, FIRST.replace("content[0]", "content[32]"), "the limit is 32"),
        ([picture()] * 32, {}, "messages", "maximum context length"),
        ([{"type": "image_url"}], {}, "messages[0].content[0].image_url", "required"),
        ([{"type": "video_url"}], {}, "messages[0].content[0]", "only text and image_url"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_before_it_reaches_an_engine(seeing, monkeypatch, parts, options, param, said):
    monkeypatch.setattr(seeing().source, "engine", None)
    error = seeing().refusal({"messages": showing(*parts), "mm_processor_kwargs": options})
    assert error["param"] == param and said in error["message"]


def test_a_text_model_says_that_it_takes_no_images(api):
    for body in ({"messages": showing(picture())}, {"input": input_showing(picture(), "Hi.")}):
        assert "this model takes only text" in api.refusal(body)["message"]


def _packed(data):
    return {"kwargs_data": {"image": [base64.b64encode(data).decode()]}}


def _placed(*places):
    return {"mm_placeholders": {"image": [{"offset": offset, "length": length} for offset, length in places]}}


@pytest.mark.parametrize(
    ("change", "param", "said"),
    [
        (_packed(pickle.dumps({"pixel_values": [1.0]})), ".kwargs_data.image[0]", "is not a PNG"),
        (_packed(b'{"version": 2}\n'), ".kwargs_data.image[0]", "version 2"),
        (_packed(b"{oops\n"), ".kwargs_data.image[0]", "not valid JSON"),
        (_packed(b'{"version": 1, "mm_processor_kwargs": {"x": 1}}\n'), ".kwargs_data.image[0]", "'x'"),
        (_packed(saved(picture(0, 16, 16))), ".mm_placeholders.image[0].length", "takes 4 tokens"),
        ({"kwargs_data": {"image": [None]}}, ".kwargs_data.image[0]", "never found by a hash"),
        ({"kwargs_data": None}, ".kwargs_data.image", "has 0 item(s)"),
        ({"mm_hashes": {"image": ["a", "b"]}}, ".mm_hashes.image", "has 2 item(s)"),
        ({"mm_hashes": {"video": ["a"]}}, ".mm_hashes", "'video'"),
        (_placed((0, 20)), ".mm_placeholders.image[0].offset", "not where"),
        (_placed((10**20, 20)), ".mm_placeholders.image[0].offset", "not where"),
        (_placed((-1, 20)), ".mm_placeholders.image[0].offset", "greater than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_features_are_checked_against_the_image_and_the_tokens(seeing, change, param, said):
    rendered = seeing().render({"messages": showing(picture())})
    error = seeing().refusal(rendered | {"features": rendered["features"] | change})
    assert error["param"] == f"features{param}" and said in error["message"]


def test_an_image_is_never_dropped_in_silence(seeing):
    rendered = seeing().render({"messages": showing(picture())})
    url = data_url(picture())
    ids = rendered["token_ids"]
    for body, param in [
        ({"token_ids": ids}, "token_ids"),
        ({"prompt": ids}, "prompt"),
        ({"prompt": ids, "features": rendered["features"]}, "features"),
        ({"prompt": "Hi.", "multi_modal_data": {"image": url}}, "multi_modal_data"),
        ({"messages": [{"role": "user", "content": "Hi.", "images": [url]}]}, "messages[0].images"),
    ]:
        assert seeing().refusal(body)["param"] == param
    assert seeing().ask({"prompt": [IMAGE_TOKEN] * 3 + [5, IMAGE_TOKEN], "max_tokens": 1})["choices"]


def test_placeholders_may_not_overlap(seeing):
    rendered = seeing().render({"messages": showing(picture(), picture())})
    places = rendered["features"]["mm_placeholders"]["image"]
    places[1] = places[0]
    assert "lies before the end" in seeing().refusal(rendered)["message"]


def test_features_take_a_bare_image_file_and_the_first_version_of_the_format(seeing):
    rendered = seeing().render({**ASK, "messages": showing(picture())})
    data = saved(picture())
    header = b'{"version": 1, "mm_processor_kwargs": {"size": {"shortest_edge": 16, "longest_edge": 4096}}}\n'
    assert _packed(header + data).items() <= rendered["features"].items()
    bare = {"mm_placeholders": rendered["features"]["mm_placeholders"], **_packed(data)}
    assert essence(seeing().ask(rendered | {"features": bare})) == essence(seeing().ask(rendered))
