"""Run a Python module under a real multi-node Linux kernel, in an emulated machine.

The guest has no network. It sees this machine's files read-only, and can write to one folder.
Emulation proves placement, pinning and results, never speed.
"""

import lzma
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
_KERNEL_FOLDER = REPOSITORY / "build" / "guest-kernel"
_PACKAGES = {"qemu-system-x86_64": "qemu-system-x86", "busybox": "busybox-static"}
_DRIVERS = ("virtio_pci", "9pnet_virtio", "9p")
_MODULE = re.compile(r".*/(?:virtio|9p|netfs|fscache)/([\w-]+)\.ko(\.xz)?")


@dataclass(frozen=True)
class GuestNode:
    cpus: tuple[int, ...]
    megabytes: int


LAYOUTS = {
    "two": (GuestNode((0, 1), 2048), GuestNode((2, 3), 2048)),
    "four": tuple(GuestNode((cpu,), 1024) for cpu in range(4)),
    "lopsided": (GuestNode((0, 1, 2), 3072), GuestNode((3,), 0), GuestNode((), 1024)),
}


def run_in_guest(layout, module, folder, timeout=1800):
    """Boot `layout` and run `python -m module folder`; `folder` is the writable one."""
    if missing := [package for tool, package in _PACKAGES.items() if not shutil.which(tool)]:
        raise RuntimeError(f"The guest needs: sudo apt-get install {' '.join(missing)}")
    kernel = _fetch_kernel()
    with tempfile.TemporaryDirectory() as scratch:
        ramdisk = _pack_ramdisk(Path(scratch), kernel, [sys.executable, "-m", module], folder)
        command = [
            "qemu-system-x86_64", "-nodefaults", "-nographic", "-no-reboot", "-serial", "stdio",
            "-accel", "tcg,thread=multi", "-cpu", "max", *_hardware(LAYOUTS[layout]),
            *_share("system", Path("/"), "on"), *_share("results", folder, "off"),
            "-kernel", kernel / "vmlinuz", "-initrd", ramdisk,
            "-append", "console=ttyS0 loglevel=3 panic=-1 mitigations=off no_timer_check",
        ]  # fmt: skip
        log = folder / "console.log"
        with log.open("wb") as console:
            subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=console, stderr=console, timeout=timeout
            )
    if not (folder / "succeeded").exists():
        raise RuntimeError(f"The {layout} guest failed:\n{log.read_text(errors='replace')[-6000:]}")


def _hardware(nodes):
    cpus = sum(len(node.cpus) for node in nodes)
    yield from ("-smp", f"{cpus},sockets={cpus}", "-m", str(sum(n.megabytes for n in nodes)))
    for index, node in enumerate(nodes):
        options = ["node", f"nodeid={index}", *(f"cpus={cpu}" for cpu in node.cpus)]
        if node.megabytes:
            yield from ("-object", f"memory-backend-ram,id=ram{index},size={node.megabytes}M")
            options.append(f"memdev=ram{index}")
        yield from ("-numa", ",".join(options))


def _share(tag, path, readonly):
    escaped = str(path).replace(",", ",,")
    options = f"mount_tag={tag},readonly={readonly},security_model=none,multidevs=remap"
    return "-virtfs", f"local,path={escaped},{options}"


def _pack_ramdisk(scratch, kernel, command, folder):
    root = scratch / "root"
    (root / "host").mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), root)
    drivers = _load_order(kernel, _DRIVERS)
    for driver in drivers:
        shutil.copy(driver, root)
    job = f"cd {shlex.quote(str(REPOSITORY))} && {shlex.join([*command, str(folder)])}"
    environment = [
        f"HOME={Path.home()}", f"NUMADECK_HOME={folder / 'home'}", "PATH=/usr/bin:/bin",
        "HF_HUB_OFFLINE=1", "OPENBLAS_NUM_THREADS=1", "TMPDIR=/dev",
        "PYTHONDONTWRITEBYTECODE=1",
    ]  # fmt: skip
    plan9 = ["mount", "-t", "9p", "-o"]
    steps = [
        *(["insmod", f"/{driver.name}"] for driver in drivers),
        [*plan9, "trans=virtio,msize=262144,cache=loose,ro", "system", "/host"],
        [*plan9, "trans=virtio,msize=262144", "results", f"/host{folder}"],
        ["mount", "-t", "proc", "none", "/host/proc"],
        ["mount", "-t", "sysfs", "none", "/host/sys"],
        ["mount", "-t", "cgroup2", "none", "/host/sys/fs/cgroup"],
        ["mount", "-t", "devtmpfs", "none", "/host/dev"],
        ["chroot", "/host", "/usr/bin/env", *environment, "/bin/sh", "-c", job],
        ["touch", f"/host{folder}/succeeded"],
    ]
    script = " &&\n".join(f"/busybox {shlex.join(step)}" for step in steps)
    (root / "init").write_text(f"#!/busybox sh\n{script}\n/busybox poweroff -f\n")
    (root / "init").chmod(0o755)
    names = "\n".join(path.name for path in root.iterdir()).encode()
    archive = subprocess.run(
        ["busybox", "cpio", "-o", "-H", "newc"],
        input=names, cwd=root, capture_output=True, check=True,
    )  # fmt: skip
    (scratch / "ramdisk").write_bytes(archive.stdout)
    return scratch / "ramdisk"


def _load_order(kernel, names):
    """Each module after those that it depends on. One without a file is built in."""
    order = []
    for path in (kernel / f"{name}.ko" for name in names):
        if path.exists():
            needs = re.search(rb"\0depends=([^\0]*)", path.read_bytes())[1].decode()
            order += [*_load_order(kernel, filter(None, needs.split(","))), path]
    return list(dict.fromkeys(order))


def _fetch_kernel():
    """Debian's current kernel and its file-sharing drivers, unpacked once and never installed."""
    if (_KERNEL_FOLDER / "vmlinuz").exists():
        return _KERNEL_FOLDER
    listing = subprocess.run(
        ["apt-cache", "depends", "linux-image-amd64"], capture_output=True, text=True
    )
    if not (package := re.search(r"linux-image-\d\S+", listing.stdout)):
        raise RuntimeError("The guest needs Debian's linux-image-amd64: run sudo apt-get update.")
    _KERNEL_FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as downloads:
        subprocess.run(["apt-get", "download", package[0]], cwd=downloads, check=True)
        unpack = ["dpkg-deb", "--fsys-tarfile", *Path(downloads).glob("*.deb")]
        with (
            subprocess.Popen(unpack, stdout=subprocess.PIPE) as stream,
            tarfile.open(fileobj=stream.stdout, mode="r|") as files,
        ):
            for member in files:
                if member.isfile() and "/vmlinuz" in member.name:
                    image = files.extractfile(member).read()
                elif module := _MODULE.fullmatch(member.name):
                    data = files.extractfile(member).read()
                    target = _KERNEL_FOLDER / f"{module[1]}.ko"
                    target.write_bytes(lzma.decompress(data) if module[2] else data)
    # Written last, because it marks the folder as complete.
    (_KERNEL_FOLDER / "vmlinuz").write_bytes(image)
    return _KERNEL_FOLDER
