"""A virtual machine that joins the tests' API server as a real node."""

import contextlib
import os
import subprocess

from tests.support.ports import free_port
from tests.support.programs import program
from tests.support.servers import Process

NODE_NAME, NODE_PORT = "localhost", 30333
# Where qemu shows this machine's loopback.
HOST = "10.0.2.2"
TIMEOUT_S = 1200
# The second line spares the emulator: it translates a library once for each address that it is
# loaded at, empties its TLB at each system call under Meltdown's mitigation, and has a slow HPET.
_KERNEL_OPTIONS = (
    "root=/dev/vda rw init=/init console=ttyS0 quiet net.ifnames=0 panic=1 "
    "norandmaps mitigations=off tsc=reliable"
)


@contextlib.contextmanager
def running_node(folder, cluster):
    """Boots what tests/cluster/build left in `folder`. Yields the URL that leads to `NODE_PORT`."""
    root, disk = folder / "root", folder / "disk"
    kubelet_port, port = free_port(), free_port()
    kubeconfig = cluster.kubeconfig.read_text().replace("127.0.0.1", HOST)
    (root / "etc/kubeconfig").write_text(kubeconfig)
    (root / "etc/kubelet-port").write_text(str(kubelet_port))
    disk.unlink(missing_ok=True)
    subprocess.run(["mkfs.ext4", "-q", "-d", root, disk, "20G"], check=True)
    forwards = {kubelet_port: kubelet_port, port: NODE_PORT}
    network = "".join(f",hostfwd=tcp:127.0.0.1:{host}-:{guest}" for host, guest in forwards.items())
    machine = Process(
        None,
        program("qemu-system-x86_64"),
        *("-accel", os.environ.get("QEMU_ACCEL", "tcg"), "-cpu", "Westmere", "-m", "6G"),
        *("-nodefaults", "-display", "none", "-no-reboot", "-serial", f"file:{folder}/console"),
        *("-kernel", root / "vmlinuz", "-initrd", root / "initrd.img"),
        *("-append", _KERNEL_OPTIONS),
        *("-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"),
        *("-nic", f"user,model=virtio-net-pci,ipv6=off{network}"),
    )

    def joined():
        nodes = cluster.api.get("/api/v1/nodes").json()["items"]
        return any(is_ready(node) for node in nodes)

    try:
        with machine:
            machine.wait_until(joined, TIMEOUT_S)
            yield f"http://127.0.0.1:{port}"
    finally:
        disk.unlink()


def is_ready(manifest):
    conditions = manifest["status"].get("conditions", [])
    return any((c["type"], c["status"]) == ("Ready", "True") for c in conditions)
