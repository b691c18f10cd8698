"""`python -m tests.releases.freeze COMMIT VERSION` makes stored/VERSION.tar.xz, with that commit's own code.

The release's stack is killed in the middle of its work. Run it once for each release, and commit the archive.
"""

import json
import os
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from intarsia.transport.fleet import MEMBERS_KEY
from testbed.job_logs import read_log
from testbed.redis_server import wait_until
from testbed.stack import RoleProcess, Stack
from tests.gateway import calls
from tests.releases import frozen
from tests.releases.frozen import LINES, MODEL, NEEDS, STUCK, STUCK_LINES, question
from tests.support.text_pdfs import text_pdf

HERE = Path(__file__).resolve().parent
PATIENCE = 300


class Release:
    def __init__(self, commit, root, stack):
        archive = subprocess.check_output(["git", "archive", commit], cwd=HERE.parents[1])
        subprocess.run(["tar", "-x", "-C", root], input=archive, check=True)
        folders = [str(path.parent.parent) for path in root.glob("*/intarsia*/__init__.py")]
        self.root, self.stack, self.variables = root, stack, {"PYTHONPATH": os.pathsep.join(folders)}
        where = subprocess.check_output(**self.python("-c", "import intarsia; print(intarsia.__file__)"))
        assert where.startswith(bytes(root)), f"this is not the release's code: {where}"

    def python(self, *arguments):
        return {"args": [sys.executable, "-P", *map(str, arguments)], "env": os.environ | self.variables}

    def start(self, role, *program):
        process = RoleProcess(self.stack, role, role, {})
        process._command = self.python(*program or ("-m", "intarsia_cli"), role)["args"]
        process._environment |= self.variables
        self.stack.workers.append(process)
        process.start()
        return process

    def call(self, **actions):
        arguments = (HERE / "storing_program.py", self.stack.settings.redis_url, MODEL, json.dumps(actions))
        return json.loads(subprocess.check_output(**self.python(*arguments)))

    def interrupt(self, redis, *arguments):
        """Kills a command once it has sent its third job."""

        def num_jobs():
            return len(redis.keys("*:job:job_" + "?" * 44))

        before, url = num_jobs(), self.stack.settings.redis_url
        with subprocess.Popen(**self.python("-m", "intarsia_cli", *arguments, "--redis-url", url)) as command:
            wait_until(
                lambda: num_jobs() >= before + 3 or command.poll() is not None, PATIENCE, interval=0.002
            )
            assert command.poll() is None
            command.kill()


def store_over_http(gateway, has_responses):
    with calls.openai_client(gateway) as api, calls.http_client(gateway) as http:
        Path("document").write_bytes(bytes(range(256)) * 5000)  # more than one chunk
        file = api.files.create(file=("reçu 1.pdf", Path("document").read_bytes()), purpose="user_data")
        batch = calls.wait_for_batch(api, calls.start_batch(api, calls.batch_file(LINES)))
        open_batch = calls.start_batch(api, calls.batch_file(STUCK_LINES), metadata={"for": "café"})
        calls.wait_for_batch(api, open_batch, lambda batch: batch.request_counts.completed == 2)
        job = http.post("/v1/jobs", json=LINES["image"], headers={"idempotency-key": "http"}).json()
        seen = {
            "file": file.to_dict(),
            "batch": batch.to_dict(),
            "batch_results": list(calls.batch_results(api, batch)),
            "open_batch": open_batch.id,
            "http_job": calls.wait_for_job(http, job["id"], "completed"),
            "http_requests": {"job": LINES["image"], "open_batch": STUCK_LINES},
        }
        if has_responses:
            image = {"type": "input_image", "image_url": calls.image_part(3)["image_url"]["url"]}
            body = {"model": MODEL, "input": [{"role": "user", "content": [image]}], "max_output_tokens": 16}
            seen["response"] = http.post("/v1/responses", json=body).raise_for_status().json()
        return seen


def store_everything(release, stack, redis):
    is_first = not (release.root / "docs/responses.md").exists()  # 0.1 has no responses, needs or `convert`
    (fault := release.root / "fault").write_text(json.dumps({"action": "freeze", "tokens": 5, **STUCK}))
    release.start("worker", release.root / "tests/reliability/faulty_role.py", fault)
    release.start("vision")
    stack.wait_ready(gateway := release.start("gateway"))
    wait_until(lambda: redis.hlen(MEMBERS_KEY) == 3 or not all(p.running for p in stack.processes), PATIENCE)

    def jobs(state, **options):
        kinds = {state: {}} if is_first else {state: {}, f"{state}_with_needs": NEEDS}
        action = "cancel" if state == "cancelled" else "submit"
        return {name: (action, question(name, **more, **options)) for name, more in kinds.items()}

    seen = release.call(
        finished=("finish", question("finished", idempotency_key="finished")),
        failed=("submit", {"prompt": "What is this?", "images": [calls.data_url(b"not a picture")]}),
        pieces=("embed", {"images": question("embedded")["images"]}),
        **jobs("stopped", **STUCK),
    )
    seen |= store_over_http(gateway, has_responses=not is_first)
    images = [question(f"row-{number}")["images"][0] for number in range(frozen.NUM_ROWS)]
    Path("in.csv").write_text("\n".join(["image", *images]))
    release.interrupt(redis, *frozen.BATCH, "--out=out.jsonl")
    if not is_first:
        Path("book.pdf").write_bytes(text_pdf(*([f"Leaf {number}"] for number in range(frozen.NUM_ROWS))))
        release.interrupt(redis, *frozen.CONVERT, "--out=pages")
    for name in jobs("stopped"):
        assert any(event.tokens.token_ids for event in read_log(redis, seen[name]))
    for process in stack.processes:
        process.kill()
    queued = jobs("queued")
    for name, (_, request) in queued.items():
        request["idempotency_key"] = name
    return seen | release.call(**queued, **jobs("cancelled"))


def hide_folder(journal, folder):
    """Convert's journal notes its inputs by their whole paths. A name as long leaves its pages valid."""
    with closing(sqlite3.connect(journal)) as database:
        database.execute("PRAGMA wal_checkpoint")
    journal.write_bytes(journal.read_bytes().replace(folder.encode(), b"/".ljust(len(folder), b"x")))


def main(commit, version):
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        frozen.unpack("model", ".")
        frozen.write_weights(Path(MODEL))
        with Stack(MODEL, 0, 0, **frozen.SETTINGS) as stack, stack.queue.client() as redis:
            seen = store_everything(Release(commit, Path(root), stack), stack, redis)
            Path("seen.json").write_text(json.dumps(seen))
            Path("queue.json").write_text(frozen.dump(redis).replace(f"@{socket.gethostname()}:", "@host:"))
            with stack.cache.client() as cache:
                Path("cache.json").write_text(frozen.dump(cache))
        for journal in Path().glob("pages/.convert.journal"):
            hide_folder(journal, folder)
        with tarfile.open(frozen.STORED / f"{version}.tar.xz", "w:xz") as archive:
            for path in sorted(Path().rglob("*")):
                if path.is_file() and path.parts[0] != MODEL:
                    assert not any(place.encode() in path.read_bytes() for place in (root, folder)), path
                    archive.add(
                        path, filter=lambda info: info.replace(uid=0, gid=0, uname="", gname="", deep=False)
                    )


if __name__ == "__main__":
    main(*sys.argv[1:])
