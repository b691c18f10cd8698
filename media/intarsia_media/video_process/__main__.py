"""Answers requests about one video.

Each request on stdin and each reply on stdout is a line of JSON. The file follows the first request.
Every later one names a frame, in rising order, and RGB pixels follow its reply.
"""

import json
import os
import signal
import sys

import av

from intarsia_media.confinement import confine, reply
from intarsia_media.video_process.frames import FrameReader, Unreadable


def main() -> None:
    requests = sys.stdin.buffer
    opening = json.loads(requests.readline())
    confine(opening["memory"])
    os.nice(opening["nice"])
    data = requests.read(opening["length"])
    try:
        signal.setitimer(signal.ITIMER_REAL, opening["seconds"])
        video = FrameReader(data, opening["container"], opening["max_pixels"])
        seconds_left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        reply(size=video.size, turns=video.turns, num_frames=video.num_frames, rate=float(video.rate))
        for request in map(json.loads, requests):
            signal.setitimer(signal.ITIMER_REAL, seconds_left)
            plane = video.pixels(request["frame"])
            seconds_left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
            reply(stride=plane.line_size)
            sys.stdout.buffer.write(plane)
            sys.stdout.buffer.flush()
    except Unreadable as error:
        reply(error=str(error))
    except av.FFmpegError as error:
        reply(error=f"the video is damaged or cut short: {error.strerror}")


if __name__ == "__main__":
    main()
