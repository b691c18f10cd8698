"""`faulty_role.py FILE ROLE` runs `intarsia ROLE` with the fault that FILE describes at any moment.

A worker's fault strikes before a step, at a sequence that has `tokens` answer tokens and `computed`
positions, and, if they are named, the `seed` and a token `sampled` by this process. It is one of:

    freeze  that sequence never advances again, and the others go on
    stall   the step lasts until the fault is lifted
    spin    the same, competing for a core and for the interpreter's lock
    crash   the process dies

With `eager`, a worker drafts whatever that costs. A tiny model's steps are too quick to gain from it.

An encoder stalls or crashes after `passes` tower passes, or crashes on a file that ends with `suffix`.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

from intarsia_cli.main import main

FILE = Path(sys.argv.pop(1))


def current_fault():
    return json.loads(FILE.read_text())


def strike(fault):
    with FILE.with_suffix(".strikes").open("a") as strikes:
        strikes.write("x")
    if fault["action"] == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    while fault["action"] == "stall" and current_fault() == fault:
        time.sleep(0.01)
    while fault["action"] == "spin" and current_fault() == fault:
        sum(range(100_000))


def is_struck(generation, fault):
    sequence = generation.sequence
    return (
        len(sequence.token_ids) - len(generation.prompt.token_ids) >= fault.get("tokens", 0)
        and sequence.num_computed_tokens >= fault.get("computed", 0)
        and sequence.has_sampled >= fault.get("sampled", False)
        and fault.get("seed") in (None, generation._sampling.seed)
    )


def break_worker():
    from intarsia_worker.engine.drafting.planner import Planner
    from intarsia_worker.engine.stepper import Stepper

    step = Stepper.step

    def faulty_step(engine):
        if current_fault().get("eager"):
            Planner._worth, Planner._call_pays = lambda *_: 1, lambda _, drafts: drafts
        for generation in list(engine._generations.values()):
            if "action" in (fault := current_fault()) and is_struck(generation, fault):
                if fault.get("sampled"):
                    time.sleep(0.3)  # for that token to reach the log
                if fault["action"] == "freeze":
                    engine.remove(generation)
                strike(fault)
        return step(engine)

    Stepper.step = faulty_step


def break_encoder():
    from intarsia_media.decoder import ImageDecoder
    from intarsia_vision.encoders.base import Encoder

    encode, decode, passes = Encoder.encode, ImageDecoder.decode, []

    def faulty_encode(*arguments, **options):
        if "passes" not in (fault := current_fault()):
            passes.clear()
        elif len(passes) < fault["passes"]:
            passes.append(fault)
        else:
            strike(fault)
        return encode(*arguments, **options)

    def faulty_decode(decoder, data, *arguments):
        if "suffix" in (fault := current_fault()) and data.endswith(fault["suffix"].encode()):
            strike(fault)
        return decode(decoder, data, *arguments)

    Encoder.encode, ImageDecoder.decode = faulty_encode, faulty_decode


{"worker": break_worker, "vision": break_encoder}[sys.argv[1]]()
main()
