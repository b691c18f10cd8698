"""Prints the tables of README.md here, in about a minute.

python -m benchmarks.scaling [--write]
"""

import argparse
from pathlib import Path

import uvloop

from benchmarks.scaling.tables import fleet_table, image_table, traffic_table
from benchmarks.scaling.traffic import measure_traffic
from benchmarks.scaling.upkeep import measure_images, measure_upkeep
from benchmarks.serving.machine import describe_machine
from intarsia.settings import load_settings
from intarsia.transport.connections import connect
from intarsia_runtime.models import load_family
from intarsia_stack.processes import free_port
from testbed.redis_server import RedisServer
from testbed.stack import Stack

PAGE = Path(__file__).with_name("README.md")
EVENTS = 200
PACE_SECONDS = 0.025


async def measure(model, seconds):
    port = free_port()
    url = f"redis://127.0.0.1:{port}"
    # With no rewrite of the log, whose fork would land in one run's figures by chance.
    server = RedisServer(port=port, auto_aof_rewrite_percentage=0)
    with server, Stack(model, workers=0, encoders=0, gateways=1, redis_url=url, lease_seconds=60) as stack:
        async with connect(url) as redis:
            await measure_traffic(stack, redis, seconds / 8)  # warms up
            job = await measure_traffic(stack, redis, seconds)
            inline_job = await measure_traffic(stack, redis, seconds / 2, inline_image=True)
            events = min(EVENTS, max(2, int(seconds / PACE_SECONDS)))
            event = await measure_traffic(stack, redis, seconds / 2, events, PACE_SECONDS)
            event_peak = await measure_traffic(stack, redis, seconds, events)
            upkeep = await measure_upkeep(redis, stack.settings, max(1, int(100 * seconds)))
            images = await measure_images(redis, load_family(stack.settings))
            version = (await redis.info("server"))["redis_version"]
    machine = describe_machine()
    where = f"Measured on {machine.cores} cores of {machine.cpu}, with Redis {version}."
    return {
        "traffic": f"{where}\n\n{traffic_table(job, inline_job, event, event_peak)}",
        "images": image_table(Path(model).name, images),
        "fleet": fleet_table(job, inline_job, event, upkeep),
    }


def fill_in(page, tables):
    for name, table in tables.items():
        start, end = page.index(f"<!-- {name} -->\n"), page.index(f"<!-- end {name} -->")
        page = f"{page[:start]}<!-- {name} -->\n{table}\n\n{page[end:]}"
    return page


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=load_settings().model, help="whose images are sized")
    parser.add_argument("--seconds", type=float, default=8, help="the length of one run")
    parser.add_argument("--write", action="store_true", help="also put the tables into README.md here")
    arguments = parser.parse_args()
    tables = uvloop.run(measure(arguments.model, arguments.seconds))
    print("\n\n".join(tables.values()))
    if arguments.write:
        PAGE.write_text(fill_in(PAGE.read_text(), tables))


if __name__ == "__main__":
    main()
