"""What a release stored, kept in one archive under stored/, and put back as if no time had passed since."""

import hashlib
import json
import math
import struct
import tarfile
import time
from pathlib import Path

import numpy as np

from testbed.image_origin import png
from tests.gateway import calls

STORED = Path(__file__).with_name("stored")
MODEL = "frozen-model"  # a folder in the working directory, so that no stored name holds a path
SETTINGS = {"backend": "torch", "encoder": "torch", "precision": "fp32", "kv_cache_mb": 32, "threads": 1}
YEAR = 365 * 86400

# The release's worker stopped advancing any answer with this seed, once it had five tokens.
STUCK = {"seed": 7}
NEEDS = {"min_pixels": 96 * 96}  # 0.2 kept a job with this option under keys of its own
LINES = {"plain": calls.chat("One"), "image": calls.chat(calls.image_part(1), "Two")}
STUCK_LINES = {**LINES, "stuck": calls.chat(calls.image_part(2), "Three", max_tokens=24, **STUCK)}
BATCH = ["batch", "in.csv", "--prompt=Describe it.", "--max-tokens=48", "--window=1"]
CONVERT = ["convert", "book.pdf", f"--model={MODEL}", "--max-tokens=48", "--window=1"]
NUM_ROWS = 6  # and pages


def question(name, **options):
    """Its image is a local file, which the client uploads with the job."""
    if not (image := Path(f"{name}.png")).exists():
        image.write_bytes(png(name, (64, 64)))
    return {"prompt": "What is this?", "images": [str(image)], "max_tokens": 24, **options}


def unpack(name, folder):
    with tarfile.open(STORED / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


def write_weights(folder):
    """From the file's header alone, and the same on every machine, since stored keys hash the weights."""
    header = (folder / "header.json").read_bytes()
    tensors = {name: each for name, each in json.loads(header).items() if name != "__metadata__"}
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for name in sorted(tensors, key=lambda name: tensors[name]["data_offsets"]):
            noise = hashlib.shake_128(name.encode()).digest(math.prod(tensors[name]["shape"]))
            is_scale = "norm" in name and name.endswith("weight")
            values = (np.frombuffer(noise, np.int8) / 1024 + is_scale).astype("<f4")
            file.write(values.view("<u2")[1::2].tobytes())  # bfloat16


def dump(redis):
    """As JSON, since Redis's own dumps open only in a Redis that is as new. Bytes become Latin-1 text."""
    readers = {
        b"string": redis.get,
        b"hash": lambda key: list(redis.hgetall(key).items()),
        b"zset": lambda key: redis.zrange(key, 0, -1, withscores=True),
        b"stream": lambda key: [(number, list(fields.items())) for number, fields in redis.xrange(key)],
    }
    keys = [key for key in sorted(redis.keys()) if b"{fleet}" not in key]
    found = [(key, redis.type(key), readers[redis.type(key)](key), redis.ttl(key)) for key in keys]
    return json.dumps({"time": redis.time()[0], "keys": found}, default=lambda data: data.decode("latin-1"))


def restore(redis, text):
    """Returns the seconds by which it moved every time and deadline."""
    frozen = json.loads(text)
    shift = int(time.time()) - frozen["time"]

    def raw(text):
        return text.encode("latin-1")

    def moved(number):
        return number + shift if abs(number - frozen["time"]) < YEAR else number

    def field(name, value):
        is_time = name in ("created", "deadline") or name.endswith(("_at", "_until"))
        return moved(json.loads(value)) if is_time else raw(value)

    for name, kind, value, seconds in frozen["keys"]:
        key = raw(name)
        if kind == "string":
            redis.set(key, raw(value))
        elif kind == "hash":
            redis.hset(key, mapping={raw(name): field(name, each) for name, each in value})
        elif kind == "zset":
            redis.zadd(key, {raw(member): moved(score) for member, score in value})
        else:
            for number, fields in value:
                redis.xadd(key, {raw(name): raw(each) for name, each in fields}, number)
        if seconds >= 0:
            redis.expire(key, max(seconds, 1))
    return shift
