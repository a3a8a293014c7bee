"""The supervisor, with processes that only sleep and probes that the test controls."""

import subprocess

import pytest

from chiasm.runtime.supervisor import HealthChecks, Supervised
from tests.support.servers import eventually


@pytest.mark.parametrize("loading", [False, True], ids=["ready", "loading"])
def test_a_silent_service_is_restarted_unless_it_is_loading(loading, caplog):
    started, probed = [], []

    def start(restarts):
        assert restarts == len(started)
        started.append(subprocess.Popen(["sleep", "600"], start_new_session=True))
        return started[-1]

    def is_live(timeout_s):
        probed.append(timeout_s)
        return len(probed) == 1 or len(started) > 1

    service = Supervised(
        "encoder", start, HealthChecks(is_live, lambda _: not loading, stall_s=0.1)
    )
    try:
        eventually(lambda: len(probed) >= 3)
        service.check(restart=True)  # notices
        service.check(restart=True)  # restarts
        assert [process.poll() for process in started] == ([None] if loading else [-9, None])
        assert ("The encoder has not answered" in caplog.text) != loading
    finally:
        service.wait_or_kill(0)
