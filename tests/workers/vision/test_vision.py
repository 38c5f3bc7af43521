import asyncio
import io
import shutil
import threading

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

from seriatim.workers.errors import StartupError
from seriatim.workers.protocol.images import BadImage
from seriatim.workers.vision.actor import ImageEncoder
from seriatim.workers.vision.decoding import decode, upright_size
from seriatim.workers.vision.tower import GivenUp
from tests.support import vision
from tests.support.checkpoints import edit_json
from tests.support.in_process import InProcess
from tests.support.pictures import picture, saved, showing


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_every_family_agrees_with_transformers(checkpoint, family):
    model = checkpoint(family)
    parts = ["Look:", picture(0), picture(1, 21, 70), " and ", picture(2, 9, 9), "?"]
    api = InProcess(model, dtype="float32", max_model_len=512, max_num_batched_tokens=23)
    size = {"shortest_edge": 1000, "longest_edge": 1300} if "qwen" in family else {"longest_edge": 40}
    for options in ({}, {"size": size}, *([] if "qwen" in family else [{"do_image_splitting": False}])):
        assert vision.errors(api, model, parts, showing(*parts), options).max() < 1e-4


@pytest.mark.parametrize("family", ["qwen2.5-vl", "idefics3"])
def test_an_images_tokens_follow_from_its_size_as_they_do_in_transformers(checkpoint, seeing, family):
    @settings(max_examples=25)
    @given(st.integers(1, 130), st.integers(1, 130), st.integers(10, 90))
    @example(49, 1, 49)
    @example(64, 33, 33)
    def check(width, height, edge):
        size = (
            {"longest_edge": edge} if family == "idefics3" else {"shortest_edge": 64, "longest_edge": edge**2}
        )
        image = picture(0, width, height)
        response = seeing(family).post(
            {"messages": showing(image), "mm_processor_kwargs": {"size": size}}, "/tokenize"
        )
        expected = vision.expected_inputs(checkpoint(family), [image], size=size)
        assert response.json()["tokens"] == expected["input_ids"][0].tolist()

    check()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_an_image_upright(format, orientation):
    (exif := Image.Exif())[0x112] = orientation
    data = saved(picture(), format, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert expected.size == ((30, 40) if 5 <= orientation <= 8 else (40, 30))
    assert np.array_equal(decode(data), expected)
    assert upright_size(data) == expected.size[::-1]


def _palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("image", "format", "options", "colour"),
    [
        (Image.new("L", (4, 4), 90), "JPEG", {}, (90, 90, 90)),
        (Image.new("1", (4, 4), 1), "PNG", {}, (255, 255, 255)),
        (Image.new("I;16", (4, 4), 0x5AFF), "PNG", {}, (90, 90, 90)),
        (Image.new("I;16", (4, 4), 7), "PNG", {"transparency": 7}, (255, 255, 255)),
        (_palette(), "PNG", {}, (10, 200, 30)),
        (_palette(), "GIF", {}, (10, 200, 30)),
        (_palette(), "PNG", {"transparency": 1}, (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 128)), "PNG", {}, (255, 127, 127)),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 128)), "WEBP", {"lossless": True}, (255, 127, 127)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
        (Image.new("RGB", (4, 4), (1, 2, 3)), "PNG", {"exif": b"Exif\0\0II*\0broken"}, (1, 2, 3)),
    ],
    ids=lambda value: getattr(value, "mode", None),
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_every_mode_becomes_rgb_over_white(image, format, options, colour):
    assert decode(saved(image, format, **options)).getcolors() == [(16, colour)]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_damaged_file_decodes_to_the_size_that_was_measured_or_is_refused(format):
    data = saved(picture(), format)
    draw = np.random.default_rng(0)
    refused = 0
    for place in range(0, len(data), 3):
        for damaged in (data[:place], data[:place] + draw.bytes(1) + data[place + 1 :]):
            try:
                assert upright_size(damaged) == decode(damaged).size[::-1]
            except BadImage:
                refused += 1
    assert refused > 10


@pytest.mark.parametrize(
    ("family", "options", "grid"),
    [("qwen2.5-vl", {}, (8, 8)), ("qwen2.5-vl", {"max_pixels": 10**6}, (22, 22)), ("idefics3", {}, (5, 4))],
)
def test_the_warm_up_takes_the_largest_image_that_options_and_context_allow(seeing, family, options, grid):
    assert seeing(family).source.engine.tower.warm_up(options) == grid


def test_the_encoder_gives_an_image_up_for_a_later_one(seeing, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    engine = seeing("idefics3").source.engine
    reader = seeing("idefics3").model.images
    ((file, _),) = reader.read([("", saved(picture()), reader.defaults)], None)
    encoder = ImageEncoder(engine.runner.config, None, {})

    async def both():
        encoder._thread.submit((go := threading.Event()).wait)
        calls = [asyncio.create_task(encoder.encode(file, number)) for number in (1, 3, 2)]
        await asyncio.sleep(0)
        go.set()
        return await asyncio.gather(*calls)

    first, latest, late = (embeddings for _, embeddings in asyncio.run(both()))
    assert first is late is None and latest.tobytes() == engine.tower.encode(file).tobytes()
    with pytest.raises(GivenUp):  # And part of the way through.
        engine.tower.encode(file, iter([True] * 50 + [False]).__next__)


def _with_tensors(change):
    def edit(folder):
        change(tensors := load_file(folder / "model.safetensors"))
        save_file(tensors, folder / "model.safetensors")

    return edit


@pytest.mark.parametrize(
    ("edit", "given", "said"),
    [
        (_with_tensors(lambda t: t.pop("visual.merger.ln_q.weight")), {}, "no tensor .*merger.ln_q"),
        (_with_tensors(lambda t: t.update({"visual.more": t["model.norm.weight"] + 1})), {}, "visual.more"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), {}, "no preprocessor_config.json"),
        (lambda folder: edit_json(folder / "config.json", image_token_id=9), {}, "image_token_id"),
        (lambda folder: edit_json(folder / "preprocessor_config.json", patch_size=2), {}, "patch_size"),
        (None, {"hf_overrides": {"rope_scaling": {"type": "mrope"}}}, "mrope_section must be"),
        (None, {"mm_processor_kwargs": {"crop": 1}}, "--mm-processor-kwargs: 'crop' is not supported"),
    ],
)
def test_a_checkpoint_that_cannot_see_rightly_is_refused_at_start(checkpoint, tmp_path, edit, given, said):
    folder = shutil.copytree(checkpoint("qwen2.5-vl, as first published"), tmp_path / "model")
    if edit:
        edit(folder)
    with pytest.raises(StartupError, match=said):
        InProcess(folder, max_model_len=64, **given)
