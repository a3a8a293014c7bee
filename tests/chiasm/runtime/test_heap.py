import os
import subprocess
import sys

import pytest

GROWTH_WHEN_THREADS_TAKE_200_MIB = """
import sys, threading
import psutil
from chiasm.runtime import heap
from chiasm.options import CommonOptions
from chiasm.runtime.process import set_up_process

set_up_process("test", CommonOptions(), one_heap=True)
heap.reserve(int(sys.argv[1]) << 20)
held, before = [], psutil.Process().memory_info().rss
together = threading.Barrier(5)

def take():
    held.extend([b"x" * (2 << 20) for _ in range(25)])
    together.wait()

for _ in range(4):
    threading.Thread(target=take).start()
together.wait()
print(psutil.Process().memory_info().rss - before >> 20)
"""


@pytest.mark.parametrize("reserved_mib, growth_mib", [(0, 200), (200, 0)])
def test_every_thread_gets_reserved_memory(reserved_mib, growth_mib):
    command = [sys.executable, "-c", GROWTH_WHEN_THREADS_TAKE_200_MIB, str(reserved_mib)]
    # As in a supervised process, whose first thread watches its parent.
    env = os.environ | {"_CHIASM_PARENT_PID": str(os.getpid())}
    assert int(subprocess.check_output(command, env=env)) == pytest.approx(growth_mib, abs=10)
