"""One boot of the emulated machine, and the commands that the host gives it."""

import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from scripts.containers import Failure

STARTED = time.monotonic()
# The features that are off only make emulation slower.
CPU = "max,erms=off,la57=off,smap=off,mpx=off,pku=off,svm=off"
# With -icount the guest's clock counts instructions, so a busy host does not make its timeouts run out.
MACHINE = f"-accel tcg -cpu {CPU} -icount shift=0 -nic none -m 4096 -nodefaults -display none -no-reboot"
KERNEL = (
    "root=/dev/vda rw console=ttyS0 quiet panic=-1 "
    "mitigations=off nowatchdog init_on_alloc=0 hardened_usercopy=off norandmaps audit=0 lsm=apparmor"
)


class Guest:
    """Leaving its `with` block kills QEMU, which the guest takes for a power cut."""

    def __init__(self, root: Path, disks: Path) -> None:
        [kernel], [initrd] = root.glob("boot/vmlinuz-*"), root.glob("boot/initrd.img-*")
        self._log = disks / "boot.log"
        command = ["qemu-system-x86_64", *MACHINE.split()]
        command += ["-kernel", str(kernel), "-initrd", str(initrd), "-append", KERNEL]
        for name in ("system.raw", "layers.raw"):
            command += ["-drive", f"file={name},if=virtio,format=raw,cache=unsafe,discard=unmap"]
        command += ["-drive", "file=kept.qcow2,if=virtio,format=qcow2,cache=writeback"]
        command += [
            "-serial",
            f"file:{self._log}",
            "-device",
            "virtio-rng-pci",
            "-device",
            "virtio-serial-pci",
        ]
        command += ["-chardev", "stdio,id=host", "-device", "virtserialport,chardev=host,name=host"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._qemu = subprocess.Popen(command, cwd=disks, **pipes, text=True, errors="replace")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._qemu.kill()
        self._qemu.wait()

    def wait_for_boot(self) -> None:
        self._show(self._output("the boot"))

    def lines(self, command: str) -> Iterator[str]:
        print(command, file=self._qemu.stdin, flush=True)
        return self._output(f"`{command}`")

    def run(self, command: str) -> None:
        self._show(self.lines(command))

    def _output(self, what: str) -> Iterator[str]:
        for line in self._qemu.stdout:
            text, is_last, status = line.rstrip().rpartition("exit status ")
            if not (is_last and not text):
                yield line.rstrip()
            elif status == "0":
                return
            else:
                raise Failure(f"in the guest, {what} exited with {status}")
        raise Failure(f"QEMU ended during {what}; see {self._log}")

    def _show(self, lines: Iterator[str]) -> None:
        for line in lines:
            minutes, seconds = divmod(int(time.monotonic() - STARTED), 60)
            print(f"{minutes:3}:{seconds:02} {line}", flush=True)
