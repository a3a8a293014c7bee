"""Programs that some tests need, and that `.ci/tools` installs."""

import os
import shutil

import pytest


def need(found, what):
    """Skips the test without it, or in CI fails."""
    if not found:
        leave = pytest.fail if os.environ.get("CHIASM_TEST_REQUIRE_TOOLS") else pytest.skip
        leave(f"needs {what}, which .ci/tools installs")


def program(name):
    need(path := shutil.which(name), name)
    return path
