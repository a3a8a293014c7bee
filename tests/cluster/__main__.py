"""Runs the chart's life on a real node: `python -m tests.cluster FOLDER`, or `make cluster-test`.

The machine's console goes to FOLDER/console, and the control plane's output to FOLDER/log. The
processor is emulated, unless QEMU_ACCEL=kvm.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.cluster import steps
from tests.cluster.hub import running_hub
from tests.cluster.node import running_node
from tests.cluster.release import Release
from tests.support.kubernetes import running_cluster


def say(text):
    print(time.strftime("%X"), text, file=sys.stderr)


def main(folder):
    subprocess.run([Path(__file__).with_name("build"), folder], check=True)
    say("Built the images and the node.")
    with (
        (folder / "log").open("w") as log,
        contextlib.redirect_stdout(log),
        tempfile.TemporaryDirectory(dir=folder) as state,
        running_hub(Path(state, "hub")) as hub_port,
        running_cluster(Path(state), for_a_node=True) as cluster,
        running_node(folder, cluster) as url,
    ):
        say("The node is ready.")
        models, release = steps.Models(Path(state, "hub")), Release(cluster, url, hub_port)
        for step in steps.ALL:
            try:
                say(step(release, models))
            except Exception:
                say(release.kubectl("get", "events,pods"))
                for name in release.pods():
                    say(release.kubectl("logs", "--prefix", "--ignore-errors", "--tail=40", name))
                raise
    say("Passed.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
