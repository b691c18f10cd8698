import asyncio
import hashlib

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Origin
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from PIL.PngImagePlugin import PngInfo

from intarsia.errors import ImageError, InvalidRequest, PromptTooLong
from intarsia.jobs.keys import job_key, new_job_id
from intarsia.spans import encode_span
from intarsia.store.connection import CacheConnection
from intarsia.store.embeddings import EmbeddingStore
from intarsia.tensors import array_from_tensor
from intarsia.transport import connections
from intarsia.transport.fleet import machine_id
from intarsia.v1.common_pb2 import DETAIL_HIGH, DETAIL_LOW, ImageSource
from intarsia.v1.vision_pb2 import EmbedInput, InfoRequest
from intarsia_media.decoder import ImageDecoder
from intarsia_vision.encoders.base import Encoder
from testbed.vision import data_url, eventually, file_of, many_tiles, one_tile, picture
from tests.support import oracle

JOB = new_job_id("model")


def keys_of(layout):
    return [piece.key for image in layout.images for piece in image.pieces]


def pdf_of(*seeds):
    first, *rest = (picture(seed) for seed in seeds)
    return file_of(first, "PDF", save_all=True, append_images=rest)


@pytest.fixture
def decodes(monkeypatch):
    files, decode = [], ImageDecoder.decode
    monkeypatch.setattr(
        ImageDecoder, "decode", lambda self, data, *a: files.append(data) or decode(self, data, *a)
    )
    return files


@pytest.fixture
async def origin():
    async def handle(request):
        server.requests += 1
        body = server.files.get(request.path)
        return web.Response(body=body, status=200 if body else 404)

    app = web.Application()
    app.router.add_get("/{name}", handle)
    async with Origin(app) as server:
        server.files, server.requests = {}, 0
        yield server


@pytest.mark.parametrize("encoder", ["openvino", "torch"])
async def test_stored_embeddings_equal_those_of_transformers(start_service, tiny_model, redis_url, encoder):
    vision = await start_service(encoder=encoder, precision="fp32", encoder_batch_size=4)
    images = [picture(1, (161, 184)), picture(2, (300, 70)), picture(3, (1, 1))]
    sources = [ImageSource(url=data_url(file_of(image)), detail=DETAIL_HIGH) for image in images]
    layout, pieces = await vision.resolve(*sources)

    assert [piece.index for piece in pieces] == list(range(len(keys_of(layout))))
    assert not any(piece.cached or piece.HasField("tensor") for piece in pieces)
    async with connections.connect(redis_url) as redis:
        store = EmbeddingStore(redis, vision.settings)
        for image, laid_out in zip(images, layout.images, strict=True):
            rows = np.concatenate(await store.get([piece.key for piece in laid_out.pieces]))
            np.testing.assert_allclose(rows, oracle.load(tiny_model).embed(image), rtol=1e-3, atol=1e-3)


async def test_spans_become_placeholders_at_the_positions_given(vision):
    start = vision.family.span_start_id
    token_ids = [5, *encode_span(one_tile(1).url, start, slots=9000), 6, *encode_span(one_tile(2).url, start)]
    layout, _ = await vision.resolve(token_ids=token_ids)

    plan = vision.family.plan_image(64, 64, DETAIL_LOW, 0)
    assert list(layout.token_ids) == [5, *plan.token_ids, 6, *plan.token_ids]
    offset = plan.pieces[0].offset
    positions = [(image.span, image.pieces[0].position) for image in layout.images]
    assert positions == [(0, 1 + offset), (1, 2 + len(plan.token_ids) + offset)]
    assert layout.images[0].content_hash == hashlib.sha256(file_of(picture(1))).hexdigest()


async def test_a_stream_with_no_span_comes_back_unchanged(vision):
    layout, pieces = await vision.resolve(token_ids=[1, 2, 3], images=[one_tile(1)])
    assert (list(layout.token_ids), pieces) == ([1, 2, 3], [])


async def test_a_repeat_costs_no_decode_and_no_pass_even_on_another_encoder(start_service, decodes):
    first, second = await start_service(), await start_service()
    layout, _ = await first.resolve(many_tiles(1))
    again, pieces = await second.resolve(many_tiles(1))
    assert again == layout and all(piece.cached for piece in pieces)
    assert (len(decodes), first.tiles_encoded, second.tiles_encoded) == (1, 17, 0)


async def test_new_rules_encode_again_only_the_files_whose_pixels_change(start_service, monkeypatch):
    (linear := PngInfo()).add(b"gAMA", (100_000).to_bytes(4))
    sources = [ImageSource(url=data_url(file_of(picture(1), pnginfo=linear))), one_tile(2)]
    with monkeypatch.context() as released:  # which read no such tag
        released.setattr("intarsia_media.decoder._RULES_VERSION", 4)
        released.setattr("intarsia_media.raster.stated_encoding", lambda *_: None)
        await (await start_service()).resolve(*sources)
    _, pieces = await (await start_service()).resolve(*sources)
    *tagged, plain = (piece.cached for piece in sorted(pieces, key=lambda piece: piece.index))
    assert plain and tagged and not any(tagged)


async def test_calls_that_bring_a_file_at_once_decode_it_once(vision, decodes):
    await asyncio.gather(*(vision.resolve(many_tiles(1)) for _ in range(8)))
    assert (len(decodes), vision.tiles_encoded) == (1, 17)


async def test_a_repeated_upload_is_not_read_and_takes_one_round_trip(vision, redis_server, monkeypatch):
    data = file_of(picture(1, (256, 256)))
    source = ImageSource(url=f"upload:{hashlib.sha256(data).hexdigest()}")
    redis_server.client().hset(f"{job_key(JOB)}:uploads", source.url, data)
    await vision.resolve(source, job_id=JOB)
    await eventually(lambda: not redis_server.client().keys("*encoding*"))

    trips, attempt = [], CacheConnection.attempt
    monkeypatch.setattr(
        CacheConnection, "attempt", lambda self, command: trips.append(1) or attempt(self, command)
    )
    _, pieces = await vision.resolve(source, job_id="a job with no uploads")
    assert [piece.cached for piece in pieces] == [True] * 17 and len(trips) == 1


async def test_an_upload_that_is_missing_or_is_not_what_its_handle_says_is_refused(vision, redis_server):
    source = ImageSource(url="upload:" + "a" * 64)
    with pytest.raises(ImageError, match="image 1: its upload is not stored"):
        await vision.resolve(source, job_id=JOB)
    redis_server.client().hset(f"{job_key(JOB)}:uploads", source.url, file_of(picture(1)))
    with pytest.raises(ImageError, match="content has changed"):
        await vision.resolve(source, job_id=JOB)


async def test_keys_follow_the_pixels_and_whatever_changes_the_output(start_service):
    vision, bf16 = await start_service(), await start_service(encoder="torch", precision="bf16")
    image = picture(1, (128, 128))

    async def keys(service, data, **options):
        [embedded] = await service.embed(EmbedInput(data=data, source=ImageSource(**options)))
        return {piece.key for piece in embedded.pieces}

    base = await keys(vision, file_of(image))
    assert await keys(vision, file_of(image, "BMP")) == base and vision.tiles_encoded == 5
    assert not base & await keys(vision, file_of(image), detail=DETAIL_HIGH)
    assert not base & await keys(bf16, file_of(image))
    image.putpixel((127, 127), (1, 2, 3))
    assert not base & await keys(vision, file_of(image))


async def test_one_image_twice_in_a_call_is_encoded_once(vision):
    layout, pieces = await vision.resolve(one_tile(1), one_tile(2), one_tile(1))
    assert len(pieces) == 3 and len(set(keys_of(layout))) == vision.tiles_encoded == 2
    assert vision.backlog_bytes == 0


async def test_a_content_hash_spares_the_fetch_and_pins_the_content(start_service, origin, redis_server):
    vision = await start_service(allow_host="127.0.0.1")
    origin.files["/a"] = file_of(picture(1))
    url = str(origin.make_url("/a"))
    layout, _ = await vision.resolve(ImageSource(url=url))
    pinned = ImageSource(url=url, content_hash=layout.images[0].content_hash)

    origin.files["/a"] = file_of(picture(2))
    assert (await vision.resolve(pinned))[0] == layout and origin.requests == 1
    assert keys_of((await vision.resolve(ImageSource(url=url)))[0]) != keys_of(layout)

    redis_server.client().delete(*keys_of(layout))
    with pytest.raises(ImageError, match="its content has changed"):
        await vision.resolve(pinned)
    origin.files["/a"] = file_of(picture(1))
    assert (await vision.resolve(pinned))[0] == layout


async def test_an_error_names_the_image_and_not_its_secret(start_service, origin):
    vision = await start_service(allow_host="127.0.0.1")
    missing = ImageSource(url=str(origin.make_url("/gone?signature=hush")))
    with pytest.raises(ImageError, match=r"^image 2 \(http://127.*/gone.*404") as raised:
        await vision.resolve(one_tile(1), missing)
    assert "hush" not in raised.value.message
    assert (vision.tiles_encoded, vision.backlog_bytes) == (0, 0)


async def test_a_path_is_never_opened(vision, tmp_path):
    path = tmp_path / "real.png"
    picture(1).save(path)
    for url in (str(path), path.as_uri(), f"upload:{path}"):
        with pytest.raises(ImageError, match=r"^image 1: "):
            await vision.resolve(ImageSource(url=url))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (EmbedInput(), "neither a URL nor data"),
        (EmbedInput(data=b"x", source=ImageSource(url="data:,")), "both a URL and data"),
        (EmbedInput(data=b"<html>"), "image 2: "),
        (EmbedInput(data=file_of(picture(1), "JPEG")[:-200]), "image 2: "),
        (EmbedInput(data=b"x", source=ImageSource(content_hash="abc")), "not a SHA-256"),
        (EmbedInput(data=b"x", source=ImageSource(detail=9)), "detail is 9"),
    ],
)
async def test_bad_input_fails_its_own_call_only(vision, item, message):
    with pytest.raises(InvalidRequest, match=message):
        await vision.embed(one_tile(1), item)
    assert len(await vision.embed(one_tile(1))) == 1


async def test_a_call_for_another_model_or_with_a_broken_span_is_refused(vision):
    with pytest.raises(InvalidRequest, match="not other/model"):
        await vision.resolve(one_tile(1), model="other/model")
    with pytest.raises(InvalidRequest, match="never closed"):
        await vision.resolve(token_ids=[vision.family.span_start_id, 104])


async def test_the_prompt_limit_counts_image_tokens_and_costs_no_pass(vision):
    length = 2 + len(vision.family.plan_image(256, 256, DETAIL_HIGH, 0).token_ids)
    with pytest.raises(PromptTooLong, match=f"{length} tokens.* limit is {length - 1}"):
        await vision.resolve(many_tiles(1), max_prompt_tokens=length - 1)
    assert (vision.tiles_encoded, vision.backlog_bytes) == (0, 0)
    assert len((await vision.resolve(many_tiles(1), max_prompt_tokens=length))[0].token_ids) == length


async def test_limits_on_a_request_give_the_value_and_the_flag_and_cost_no_pass(start_service):
    vision = await start_service(max_images=3, max_tiles=18, max_request_mb=0.02)
    bitmaps = [file_of(picture(seed), "BMP") for seed in (1, 2)]
    for inputs, message in [
        ([one_tile(seed) for seed in range(4)], "4 images.* limit is 3 .--max-images"),
        ([one_tile(1), pdf_of(1, 2, 3)], "4 images.* limit is 3 .--max-images"),
        (
            [EmbedInput(data=file_of(picture(1, (8, 8))), source=ImageSource(detail=DETAIL_HIGH))] * 2,
            "34 tiles.* limit is 18 .--max-tiles",
        ),
        (bitmaps, "24,684 bytes.* limit is 20,971 .--max-request-mb"),
    ]:
        with pytest.raises(ImageError, match=message):
            await vision.embed(*inputs)
    assert (vision.tiles_encoded, vision.backlog_bytes) == (0, 0)


async def test_a_pdf_gives_an_image_for_each_page_and_its_options_are_in_the_key(vision, decodes):
    url = data_url(pdf_of(1, 2, 3))
    whole, _ = await vision.resolve(ImageSource(url=url, detail=DETAIL_LOW), one_tile(4))
    assert [image.span for image in whole.images] == [0, 0, 0, 1]
    second, [piece] = await vision.resolve(ImageSource(url=url, detail=DETAIL_LOW, pages="2"))
    assert keys_of(second) == keys_of(whole)[1:2] and piece.cached
    await vision.resolve(ImageSource(url=url, detail=DETAIL_LOW))
    assert len(decodes) == 3


async def test_embed_gives_keys_and_shapes_and_tensors_when_asked(vision):
    [plain] = await vision.embed(file_of(picture(1)))
    [full] = await vision.embed(one_tile(1), include_tensors=True)
    [first], [second] = plain.pieces, full.pieces
    assert not first.HasField("tensor") and (first.cached, second.cached) == (False, True)
    assert first.key == second.key
    assert (
        array_from_tensor(second.tensor).shape
        == tuple(first.shape)
        == (16, vision.family.decoder.hidden_size)
    )


async def test_info_health_and_reflection_describe_the_service(vision):
    info = await vision.stub.Info(InfoRequest())
    assert (info.encoder, info.device, info.precision) == ("native", "cpu", "int8")
    assert "NVIDIA" in info.passed_over["tensorrt"] and info.span_start_id == vision.family.span_start_id
    for name in ("", "intarsia.v1.Vision"):
        health = await health_pb2_grpc.HealthStub(vision.channel).Check(
            health_pb2.HealthCheckRequest(service=name)
        )
        assert health.status == health.SERVING
    stub = reflection_pb2_grpc.ServerReflectionStub(vision.channel)
    question = reflection_pb2.ServerReflectionRequest(file_containing_symbol="intarsia.v1.Vision")
    [reply] = [reply async for reply in stub.ServerReflectionInfo([question])]
    assert b"Resolve" in reply.file_descriptor_response.file_descriptor_proto[0]


async def test_the_layout_names_the_machine_whose_cpu_runs_the_tower(vision, monkeypatch):
    assert (await vision.resolve(one_tile(1)))[0].cpu_machine == machine_id()
    monkeypatch.setattr(Encoder, "on_cpu", False)
    assert (await vision.resolve(one_tile(1)))[0].cpu_machine == ""
