"""Runs the workloads of load.py against several servers in turn, and compares them.

    python -m benchmarks.race results \\
        --server "vLLM=vllm serve MODEL --port 23333" \\
        --server "LMDeploy=python -m lmdeploy serve api_server MODEL --backend pytorch" \\
        --server "Chiasm=chiasm serve MODEL"

Each command must serve on --port. The folder gets race.json, race.md, race.png (with matplotlib
installed) and the servers' logs. Leads are over the first server.
"""

import argparse
import json
import os
import re
import subprocess
from pathlib import Path

# (workload, key in load.py's output, label, whether more is better)
FIGURES = [
    ("solo", "ttft_ms", "first token, ms", False),
    ("solo", "tpot_ms", "per token, ms", False),
    ("followup", "ttft_ms", "first token, ms", False),
    ("caption", "requests_per_s", "requests/s", True),
    ("chat", "tokens_per_s", "tokens/s", True),
    ("mixed", "gap_p99_ms", "p99 gap, ms", False),
    ("mixed", "photo_ttft_p50_ms", "photo first token, ms", False),
    ("pages", "requests_per_s", "requests/s", True),
    ("long", "requests_per_s", "requests/s", True),
    ("start-up", "seconds", "seconds", False),
]


def measure(name, command, args):
    result = args.folder / f"{name}.json"
    script = Path(__file__).with_name("measure.sh")
    load_args = " ".join(["--only", *args.only]) if args.only else ""
    done = subprocess.run(
        ["bash", script, result, str(args.port), "bash", "-c", f"exec env {command}"],
        env=os.environ | {"LOAD_ARGS": load_args},
        stdout=subprocess.PIPE,
        text=True,
    )
    print(f"{name}:\n{done.stdout}", flush=True)
    if done.returncode:
        raise SystemExit(f"{name} failed.")
    seconds = int(re.search(r"ready after (\d+) s", done.stdout)[1])
    return json.loads(result.read_text()) | {"start-up": {"seconds": seconds}}


def rows_of(results):
    for workload, key, label, more_is_better in FIGURES:
        if all(workload in result for result in results.values()):
            values = [result[workload][key] for result in results.values()]
            yield f"{workload}: {label}", values, more_is_better


def table(results):
    lines = [f"| Figure | {' | '.join(results)} |", "|---" * (len(results) + 1) + "|"]
    for label, (first, *others), more_is_better in rows_of(results):
        leads = [value / first if more_is_better else first / value for value in others]
        cells = [f"{value:g} ({lead:.2f}×)" for value, lead in zip(others, leads, strict=True)]
        lines.append(f"| {label} | {first:g} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def plot(results, path):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("No plot: matplotlib is not installed.")
        return
    figure = Figure(figsize=(15, 5), layout="constrained")
    colours = [f"C{index}" for index in range(len(results))]
    for index, (label, values, more_is_better) in enumerate(rows_of(results), 1):
        axes = figure.add_subplot(2, 5, index)
        axes.bar_label(axes.bar(list(results), values, color=colours))
        axes.set_title(f"{label}\n{'higher' if more_is_better else 'lower'} is better", fontsize=10)
        axes.set_yticks([])
        axes.spines[["left", "top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--server", action="append", required=True, metavar="NAME=COMMAND")
    parser.add_argument("--port", type=int, default=23333)
    parser.add_argument("--only", nargs="+", help="workloads of load.py")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    results = {}
    for name, _, command in (server.partition("=") for server in args.server):
        results[name] = measure(name, command, args)
        (args.folder / "race.json").write_text(json.dumps(results, indent=1))
    (args.folder / "race.md").write_text(table(results))
    plot(results, args.folder / "race.png")
    print(table(results))


if __name__ == "__main__":
    main()
