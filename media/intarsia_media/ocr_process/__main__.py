"""Reads pictures, one at a time.

Each request on stdin and each reply on stdout is a line of JSON. RGB pixels follow each request.
"""

import json
import os
import signal
import sys

from intarsia_media.confinement import confine, reply

_MEMORY = 8 * 2**30  # of addresses, most of which threads reserve and never use
_CPU_SECONDS = 600  # for one picture; not by the clock, since this process gives way to others


def main() -> None:
    os.nice(10)  # a stream's decoder goes first
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    confine(_MEMORY)
    import numpy as np

    from intarsia_media.ocr_process.engine import Engine
    from intarsia_media.ocr_process.scan import read_boxes, read_picture, read_scan

    engine = None
    for request in map(json.loads, sys.stdin.buffer):
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        engine = engine or Engine(request["threads"])
        width, height = request["size"]
        image = np.frombuffer(sys.stdin.buffer.read(width * height * 3), np.uint8).reshape(height, width, 3)
        if "boxes" in request:
            reply(readings=read_boxes(engine, image, request["boxes"]))
        else:
            read = read_scan if request["is_page"] else read_picture
            reply(**vars(read(engine, image, request["scale"])))


if __name__ == "__main__":
    main()
