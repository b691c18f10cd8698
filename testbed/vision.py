"""A real vision service inside the test's own process, where its tower can be watched and held."""

import asyncio
import base64
import contextlib
import functools
import io
import threading

import grpc
import numpy as np
from PIL import Image

from intarsia.settings import load_settings
from intarsia.spans import encode_span
from intarsia.transport import rpc
from intarsia.v1.common_pb2 import DETAIL_HIGH, ImageSource
from intarsia.v1.vision_pb2 import EmbedInput, EmbedRequest, ResolveRequest
from intarsia.v1.vision_pb2_grpc import VisionStub
from intarsia_runtime.models import load_family
from intarsia_runtime.models.text_tower import towers_of
from intarsia_vision.batching.tower_thread import TowerThread
from intarsia_vision.embedding import embedder_of
from intarsia_vision.service import VisionService
from testbed.tiny_models import tiny_checkpoint


def picture(seed, size=(64, 64)):
    blocks = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.BICUBIC)


def file_of(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def one_tile(seed):
    return ImageSource(url=data_url(file_of(picture(seed))))


def many_tiles(seed):
    """17 tiles with the tiny Idefics3."""
    return ImageSource(url=data_url(file_of(picture(seed, (256, 256)))), detail=DETAIL_HIGH)


def tiny_settings(family="idefics3", **values):
    # A busy test machine would slow nice threads.
    defaults = {"device": "cpu", "grpc_port": 0, "encoder_nice": 0, "threads": 1}
    return load_settings(**{"model": str(tiny_checkpoint(family)), **defaults, **values})


@functools.cache
def tiny_family(family="idefics3"):
    return load_family(tiny_settings(family))


async def eventually(condition, timeout=60):
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.005)


class Caller:
    """Calls on one service, with its errors typed."""

    def __init__(self, channel, family):
        self.channel, self.stub, self.family = channel, VisionStub(channel), family

    def start(self, *sources, **fields):
        """A Resolve call for a token, a span and a token for each source."""
        span = encode_span("x", self.family.span_start_id)
        token_ids = [token for _ in sources for token in (7, *span, 8)]
        return self.stub.Resolve(ResolveRequest(**{"token_ids": token_ids, "images": sources, **fields}))

    async def resolve(self, *sources, **fields):
        return await self.finish(self.start(*sources, **fields))

    async def finish(self, call):
        """The layout and the pieces."""
        with _typed_errors():
            first, *rest = [reply async for reply in call]
        assert first.HasField("layout") and all(reply.HasField("piece") for reply in rest)
        return first.layout, [reply.piece for reply in rest]

    async def embed(self, *inputs, **fields):
        """Each input is a file's bytes, an ImageSource or an EmbedInput."""
        wrap = {bytes: lambda x: EmbedInput(data=x), ImageSource: lambda x: EmbedInput(source=x)}
        inputs = [wrap.get(type(item), lambda x: x)(item) for item in inputs]
        with _typed_errors():
            return (await self.stub.Embed(EmbedRequest(inputs=inputs, **fields))).images


class RunningService(Caller):
    """`passes` has each pass's pixels or tokens. While `gate` is clear, a pass begins and does not end."""

    def __init__(self, service, tower, family, settings):
        super().__init__(rpc.open_channel(service.address, settings), family)
        self.service, self.tower, self.settings = service, tower, settings
        self.passes, self.gate = [], threading.Event()
        self.gate.set()
        self.after_pass = lambda embeddings: embeddings
        self.stop = asyncio.get_running_loop().create_future()
        run = tower.encoder.run

        def watched(inputs):
            self.passes.append(next(iter(inputs.values())))
            self.gate.wait()
            return self.after_pass(run(inputs))

        tower.encoder.run = watched
        self.task = asyncio.create_task(service.run(self.stop))

    @property
    def tiles_encoded(self):
        return sum(map(len, self.passes))

    @property
    def tiles_queued(self):
        return self.service.metrics.gauges["encoder_queued_tiles"]

    @property
    def backlog_bytes(self):
        return sum(backlog.used for backlog in self.service.servicer.backlogs)


@contextlib.asynccontextmanager
async def running_service(redis_url, family="idefics3", **values):
    settings = tiny_settings(family, redis_url=redis_url, **values)
    towers = [TowerThread(each, settings) for each in towers_of(tiny_family(family))]
    for tower in towers:
        await tower.open()
    embedder = embedder_of(tiny_family(family), towers, settings.cache_dir)
    service = VisionService(tiny_family(family), settings, towers, embedder)
    running = RunningService(service, towers[0], tiny_family(family), settings)
    try:
        await running.channel.channel_ready()
        yield running
    finally:
        running.gate.set()
        await running.channel.close()
        if not running.task.done():
            running.stop.cancel()
            await running.task
        for tower in towers:
            await tower.close()


@contextlib.contextmanager
def _typed_errors():
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise rpc.error_from_rpc(error) from None
