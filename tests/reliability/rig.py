"""A stack whose workers and encoders take faults on command, and checks on its jobs."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

from intarsia.jobs.keys import job_key
from intarsia.jobs.results import Result
from testbed.job_logs import answers, completed_result, read_log
from testbed.redis_server import wait_until
from testbed.stack import RoleProcess, Stack

LEASE_SECONDS = 2
PATIENCE = 180
SETTINGS = {
    "lease_seconds": LEASE_SECONDS,
    "max_step_tokens": 32,  # so that a prefill takes several steps
    "image_wait_seconds": 0.5,
    "drain_seconds": 1,
    "kv_cache_mb": 32,
}
FIVE_TILES = (128, 128)


class FaultyProcess(RoleProcess):
    def __init__(self, stack, role, name, overrides):
        super().__init__(stack, role, name, overrides)
        self._file = stack.nursery.folder / f"{name}.fault"
        script = Path(__file__).with_name("faulty_role.py")
        self._command = [sys.executable, "-P", str(script), str(self._file), role]
        self.lift_fault()

    @property
    def strikes(self):
        return len(self._file.with_suffix(".strikes").read_text())

    def set_fault(self, **fault):
        """faulty_role.py lists them. One holds until it is lifted, through restarts too."""
        self._file.with_suffix(".strikes").write_text("")
        staged = self._file.with_suffix(".new")
        staged.write_text(json.dumps(fault))
        staged.replace(self._file)

    def lift_fault(self):
        self.set_fault()

    def wait_for_strikes(self, count=1):
        wait_until(lambda: self.strikes >= count, PATIENCE, f"{count} strikes in {self.name}")

    def revive(self):
        if not self.running:
            self.start()


class Rig(Stack):
    def __init__(self, model=None, **settings):
        super().__init__(model, **SETTINGS | settings)
        self._names = iter(range(10**6))

    def __enter__(self):
        super().__enter__()
        self.redis = self._cleanup.enter_context(self.queue.client())
        self.jobs = self._cleanup.enter_context(self.client())
        return self

    def add(self, role, wait=True, **settings):
        if role == "gateway":
            return super().add(role, wait, **settings)
        process = FaultyProcess(self, role, f"{role}-{next(self._names)}", settings)
        (self.workers if role == "worker" else self.encoders).append(process)
        process.start()
        if wait:
            self.wait_ready(process)
        return process

    @contextmanager
    def for_one_test(self):
        """Leaves Redis up, with the newest worker and encoder running and no fault."""
        yield self
        self.queue.start()
        self.cache.start()
        for group in (self.workers, self.encoders):
            kept = next((process for process in reversed(group) if process.running), group[-1])
            for process in group:
                process.lift_fault()
                if process is not kept:
                    process.kill()
            group[:] = [kept]
            kept.revive()
        self.wait_ready(*self.workers, *self.encoders)

    def submit(self, request):
        return self.jobs.submit(**request)

    def answers(self, job_id):
        """Waits for the job, which must complete with a well-formed log."""
        self.jobs.wait(job_id, PATIENCE)
        return answers(completed_result(self.redis, job_id))

    def undisturbed(self, request):
        return self.answers(self.submit(request))

    def logged(self, job_id):
        return Result.from_events(job_id, read_log(self.redis, job_id))

    def wait_for_tokens(self, job_id, count=1):
        wait_until(lambda: self.logged(job_id).usage.completion_tokens >= count, PATIENCE, "tokens")

    def field(self, job_id, name):
        return (self.redis.hget(job_key(job_id), name) or b"").decode()

    def wait_for_claims(self, *job_ids):
        wait_until(lambda: all(self.field(job, "worker") for job in job_ids), PATIENCE, "claims")

    def finisher(self, job_id):
        """The process id of the last worker that held the job."""
        return int(self.field(job_id, "worker").rpartition(":")[2])

    def tower_passes(self):
        return self.metric("intarsia_tiles_encoded_total")

    def wait_until_holding(self, worker, num_jobs):
        def does():
            own = (member for member in self.members() if member.id.endswith(f":{worker.pid}"))
            return any(member.gauges["worker_jobs"] == num_jobs for member in own)

        wait_until(does, PATIENCE, f"{worker.name} to hold {num_jobs} jobs", interval=0.1)
