import json
import subprocess
import sys

import pytest

from tests.support.servers import CPU_FLOAT32


@pytest.mark.parametrize(
    "options",
    [
        CPU_FLOAT32,
        pytest.param(
            # Twice the worst error of transformers' own fp16 on a tiny model.
            ["--device=cuda:0,cuda:0", "--dtype=float16", "--rounding=0.025"],
            marks=pytest.mark.gpu,
        ),
    ],
    ids=["cpu", "gpu"],
)
def test_a_short_soak(options, pytestconfig):
    command = [
        sys.executable,
        "-m",
        "benchmarks.soak",
        "--requests=600",
        "--faults=4",
        "--servers=1",
    ]
    command += options
    done = subprocess.run(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE)
    result = json.loads(done.stdout)
    print(result)
    assert result["passed"]
    assert len(result["faults"]) == 4
    assert sum(result["outcomes"].values()) == 600
    assert result["outcomes"]["the right answer"] > 300
    assert result["tokens"]["cached"] > result["tokens"]["prompt"] / 4
    assert result["tokens"]["accepted"] and result["tokens"]["rejected"]
