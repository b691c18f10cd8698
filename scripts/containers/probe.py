"""`python -c THIS QUESTION` runs in a container, since gRPC and Redis are not published. It reads an image
in Base64, and prints what it finds as JSON."""

import base64
import io
import json
import os
import sys
from importlib.util import find_spec

import av
import numpy
from PIL import Image, ImageDraw

from intarsia import Client
from intarsia.settings import load_settings
from intarsia_media.font_check import missing_scripts

image, question = base64.b64decode(sys.stdin.read()), sys.argv[1]
with Client() as client:
    [[piece]] = client.embed([image], detail="low", tensors=True)
    job = client.submit(question, [image], max_tokens=32)
    answer = client.wait(job, timeout=1800).text
scan, words = Image.new("RGB", (128, 64), "white"), "Harbour"  # small, since emulated OCR is very slow
ImageDraw.Draw(scan).text((16, 16), words, "black", font_size=24)
scan.save(png := io.BytesIO(), "PNG")
found = {
    "user": os.getuid(),
    "is_read_only": bool(os.statvfs("/").f_flag & os.ST_RDONLY),
    "large_packages": [name for name in ("torch", "openvino") if find_spec(name)],
    "missing_fonts": missing_scripts(load_settings()),
    "reads_video": "h264" in av.codecs_available,
    "shape": piece.tensor.shape,
    "spread": float(piece.tensor.astype(numpy.float32).std()),
    "job": job,
    "answer": answer,
    "scan": base64.b64encode(png.getvalue()).decode(),
    "scanned_words": words,
}
print(json.dumps(found))
