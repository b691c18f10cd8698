"""`intarsia status`."""

import json
from dataclasses import asdict
from typing import Any

import click

from intarsia.errors import Unavailable
from intarsia.settings import Settings
from intarsia_cli.flags import SettingsCommand
from intarsia_cli.tables import table


@click.command(cls=SettingsCommand, quiet=True, shows=("redis_url", "data_dir", "model"))
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(settings: Settings, as_json: bool) -> None:
    """Show live processes, queue depth, and jobs that were given up.

    With no --redis-url, it shows the `intarsia serve` that runs on --data-dir.
    """
    from intarsia_cli.signals import run_until_signal
    from intarsia_stack.data_dir import find_queue

    url = settings.redis_url or find_queue(settings.data_dir)
    if not url:
        raise Unavailable(
            f"no `intarsia serve` is running on {settings.data_dir}; pass --data-dir or --redis-url"
        )
    report = run_until_signal(_read_report(settings.model_copy(update={"redis_url": url})))
    click.echo(json.dumps(report, indent=2) if as_json else _as_text(report))


async def _read_report(settings: Settings) -> dict[str, Any]:
    from intarsia.queue import JobQueue
    from intarsia.transport.connections import queue_redis
    from intarsia.transport.fleet import members

    async with queue_redis(settings) as redis:
        fleet, queue = await members(redis), JobQueue(redis, settings)
        models = {member.model for member in fleet if member.model}
        if not models or "model" in settings.model_fields_set:
            models.add(settings.model)
        queues = [
            {
                "model": model,
                "waiting": await queue.depth(model),
                "given_up": [asdict(job) for job in await queue.given_up(model)],
            }
            for model in sorted(models)
        ]
    processes = [member.as_json() for member in fleet]
    for process in processes:
        process["info"] |= process.pop("facts")
    return {"processes": processes, "queues": queues}


def _as_text(report: dict[str, Any]) -> str:
    processes = [_process_row(process) for process in report["processes"]]
    queues = [
        (queue["model"], queue["waiting"]["live"], queue["waiting"]["batch"]) for queue in report["queues"]
    ]
    given_up = [(job["job_id"], job["cause"]) for queue in report["queues"] for job in queue["given_up"]]
    heading = ("PROCESS", "MODEL", "BACK END", "ADDRESS", "LOAD")
    sections = [
        table([heading, *processes]) if processes else "No process is running.",
        table([("QUEUE", "LIVE WAITING", "BATCH WAITING"), *queues]),
    ]
    if given_up:
        sections.append(table([("GIVEN UP", "CAUSE"), *given_up]))
    return "\n\n".join(sections)


def _process_row(process: dict[str, Any]) -> tuple[str, ...]:
    info, gauges = process["info"], process["gauges"]
    backend = " ".join(str(info[key]) for key in ("backend", "encoder", "device", "precision") if key in info)
    units = {
        "worker_jobs": "jobs",
        "kv_blocks_free": "free KV blocks",
        "encoder_queued_tiles": "tiles waiting",
        "open_streams": "requests",
    }
    load = ", ".join(f"{gauges[name]:.0f} {unit}" for name, unit in units.items() if name in gauges)
    if process["role"] == "supervisor":
        load = info["state"] + (f"; last failure: {info['last_failure']}" if "last_failure" in info else "")
    return process["id"], process["model"], backend, info.get("address", ""), load
