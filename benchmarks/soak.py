"""Sends image requests while encoders and ranks are killed and frozen, and clients leave.

    python -m benchmarks.soak --requests 200000 --device cpu --dtype float32

Two tenants send new pictures, known ones, and bursts of questions about one. Half of the
requests have a prediction, which may be wrong. Several servers share the requests and the faults,
so that a run can use every core. Options that this script does not know go to `chiasm serve`. It
fails unless every request ends in the answer of an undisturbed run without a cache, or in a named
error, and every server still answers at the end.
"""

import argparse
import asyncio
import base64
import contextlib
import io
import itertools
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from PIL import Image

from chiasm.transport.addresses import free_port

TILE_PX = 56
CLIENTS = 32
PICTURES = 64
ANSWER_TOKENS = 4
BURST_REQUESTS = 8
# Each tenant's key, and its line in the file of keys.
TENANTS = {"soak-key-a": "name=a", "soak-key-b": "name=b weight=3"}
# Longer than a cache block.
SYSTEM = "Describe what you are shown, briefly and without guessing at anything else. "
# The longest that any request may take, faults included.
DEADLINE_S = 120
NAMED_ERRORS = {"backend_unavailable", "timeout", "overloaded"}
# A server and its clients keep about this many busy.
CORES_PER_SERVER = 3


def write_qwen(folder):
    """The tiny hybrid Qwen, which reads these small pictures at their own size."""
    from benchmarks import qwen  # with torch, which the clients' processes do not need

    qwen.write("tiny-qwen3.5-shallow", str(folder))
    config = json.loads((file := folder / "processor_config.json").read_text())
    config["image_processor"]["size"]["shortest_edge"] = 32 * 32
    file.write_text(json.dumps(config))


def write_internvl(folder):
    """The tiny shape, with tiles of 4 × 4 patches and so of four feature rows."""
    from safetensors.torch import load_file, save_file

    from benchmarks import checkpoint

    checkpoint.write("tiny", str(folder))
    tensors = {n: t.clone() for n, t in load_file(folder / "model.safetensors").items()}
    name = "vision_tower.embeddings.position_embeddings"
    save_file(tensors | {name: tensors[name][:, :17]}, folder / "model.safetensors")
    for file, section, change in [
        ("config.json", "vision_config", {"image_size": TILE_PX}),
        ("processor_config.json", "image_processor", {"size": TILE_PX}),
    ]:
        config = json.loads((folder / file).read_text())
        config[section] |= change
        (folder / file).write_text(json.dumps(config))


MODELS = {"qwen3.5": write_qwen, "internvl": write_internvl}


def questions_about(number):
    """Three about one picture: two first turns, and a second turn."""
    rng = np.random.default_rng(number)
    pixels = rng.integers(0, 256, (*rng.integers(20, 100, 2), 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    turns = [f"Picture {number}?"], ["What is it?"], [f"Picture {number}?", "Noise.", "Why?"]
    return [Question(file.getvalue(), texts) for texts in turns]


class Question:
    """A conversation about a picture, and the answer that it gets undisturbed."""

    def __init__(self, file, texts):
        self.file, self.texts, self.expected = file, texts, None

    def body(self, suffix, **fields):
        """Bytes after a JPEG's end change its hash but not its pixels, so no cache knows it."""
        url = "data:image/jpeg;base64," + base64.b64encode(self.file + suffix).decode()
        first = [{"type": "image_url", "image_url": url}, {"type": "text", "text": self.texts[0]}]
        contents = [SYSTEM, first, *self.texts[1:]]
        roles = zip(["system", "user", "assistant", "user"], contents, strict=False)
        return dict(
            messages=[{"role": role, "content": content} for role, content in roles],
            max_tokens=ANSWER_TOKENS,
            temperature=0,
            ignore_eos=True,
            stream=True,
            stream_options={"include_usage": True},
            logprobs=True,
            top_logprobs=2,
            return_token_ids=True,
            **fields,
        )

    def prediction(self, rng):
        """Its answer, most often with one token changed."""
        ids, wrong = [entry["id"] for entry in self.expected], rng.randrange(ANSWER_TOKENS + 2)
        return {"type": "content", "token_ids": [n ^ (at == wrong) for at, n in enumerate(ids)]}

    def agrees(self, answer, rounding):
        """The same tokens and log-probabilities, up to the first near-tie."""
        for ours, theirs in zip(answer, self.expected, strict=False):
            if abs(ours["logprob"] - theirs["logprob"]) > rounding:
                return False
            best, second = (entry["logprob"] for entry in theirs["top_logprobs"])
            if ours["bytes"] != theirs["bytes"]:
                return best - second < rounding and len(answer) == ANSWER_TOKENS
        return len(answer) == ANSWER_TOKENS


class Soak:
    """The clients of one server, and the faults that it suffers."""

    def __init__(self, args, server, http):
        self.args, self.server, self.http = args, server, http
        self.rng = random.Random(args.seed)
        self.outcomes, self.faults, self.tokens = Counter(), Counter(), Counter()
        self.memory_mib, self.slowest_s = [], 0

    async def ask(self, body, key="soak-key-a"):
        """The answer's tokens, or an error's code."""
        headers = {"Authorization": f"Bearer {key}"}
        async with self.http.post("/v1/chat/completions", json=body, headers=headers) as response:
            if response.status != 200:
                return (await response.json())["error"]["code"]
            tokens = []
            async for line in response.content:
                if line.startswith(b"data: [DONE]"):
                    return tokens
                if line.startswith(b"data: "):
                    event = json.loads(line[6:])
                    if "error" in event:
                        return event["error"]["code"]
                    for choice in event["choices"]:
                        entries = choice["logprobs"]["content"] if choice.get("logprobs") else []
                        ids = choice.get("token_ids") or []
                        tokens += [e | {"id": n} for e, n in zip(entries, ids, strict=True)]
                    if usage := event.get("usage"):
                        cached = usage["prompt_tokens_details"]["cached_tokens"]
                        self.tokens.update(prompt=usage["prompt_tokens"], cached=cached)
                        for kind in ("accepted", "rejected"):
                            details = usage.get("completion_tokens_details") or {}
                            self.tokens[kind] += details.get(f"{kind}_prediction_tokens") or 0
        return "a stream that just stopped"

    async def healthy(self):
        async with asyncio.timeout(400):
            while self.server.is_running() and self.server.status() != psutil.STATUS_ZOMBIE:
                with contextlib.suppress(aiohttp.ClientConnectionError):
                    async with self.http.get("/health") as response:
                        if response.ok:
                            return
                await asyncio.sleep(0.5)
        raise RuntimeError("chiasm serve has exited")

    async def answered(self, question):
        async with asyncio.timeout(400):
            while not isinstance(answer := await self.ask(question.body(b"probe")), list):
                await self.healthy()
                await asyncio.sleep(0.1)
        return answer

    async def client(self, numbers, pictures, key):
        for number in numbers:
            questions = self.rng.choice(pictures)
            suffix = b"" if self.rng.random() < 0.1 else b"%d" % number
            burst = BURST_REQUESTS - 1 if self.rng.random() < 0.05 else 0
            asked = [number, *itertools.islice(numbers, burst)]
            await asyncio.gather(
                *(self.request(n, self.rng.choice(questions), suffix, key) for n in asked)
            )

    async def request(self, number, question, suffix, key):
        leaves, start = self.rng.random() < 0.03, time.monotonic()
        fields = {"prediction": question.prediction(self.rng)} if self.rng.random() < 0.5 else {}
        try:
            async with asyncio.timeout(self.rng.uniform(0, 0.3) if leaves else DEADLINE_S):
                answer = await self.ask(question.body(suffix, priority=number % 2, **fields), key)
        except TimeoutError:
            answer = "the client left" if leaves else "a hang"
        if isinstance(answer, list):
            right = question.agrees(answer, self.args.rounding)
            answer = "the right answer" if right else "a wrong answer"
        self.outcomes[answer] += 1
        self.slowest_s = max(self.slowest_s, time.monotonic() - start)
        if number % max(1, self.args.requests // 20) == 0:
            self.memory_mib.append(self.memory())
            print(number, dict(self.outcomes), self.memory_mib[-1], file=sys.stderr, flush=True)
        if answer in NAMED_ERRORS:
            await self.healthy()

    def processes(self):
        found = []
        for process in self.server.children(recursive=True):
            with contextlib.suppress(psutil.Error, IndexError):
                found.append((process.cmdline()[0], process))
        return found

    def memory(self):
        """The largest resident size among the processes of each title."""
        sizes = {}
        for title, process in self.processes():
            with contextlib.suppress(psutil.Error):
                sizes[title] = max(sizes.get(title, 0), process.memory_info().rss >> 20)
        return {title.removeprefix("chiasm-"): sizes[title] for title in sorted(sizes)}

    async def disturb(self, question):
        """Spreads the faults over the first 60% of the run, so that the rest shows any leak."""
        kinds = [(t, n) for t in ("rank", "encoder") for n in (signal.SIGKILL, signal.SIGSTOP)]
        plan = [kinds[(self.args.seed + n) % len(kinds)] for n in range(self.args.faults)]
        self.rng.shuffle(plan)
        for index, (target, number) in enumerate(plan):
            due = 0.6 * self.args.requests * (index + self.rng.random()) / len(plan)
            while self.outcomes.total() < due:
                await asyncio.sleep(0.05)
            # /health lags a fault by up to half a second, so only an answer shows recovery.
            await self.answered(question)
            while not (
                found := [p for t, p in self.processes() if t.startswith(f"chiasm-{target}")]
            ):
                await asyncio.sleep(0.1)
            with contextlib.suppress(psutil.NoSuchProcess):
                self.rng.choice(found).send_signal(number)
                self.faults[f"{target} {number.name}"] += 1

    async def run(self):
        await self.healthy()
        pictures = [questions_about(n) for n in range(min(PICTURES, self.args.requests // 30 + 1))]
        for number, question in enumerate(itertools.chain(*pictures)):
            question.expected = await self.ask(question.body(b"", cache_salt=f"alone {number}"))
            assert isinstance(question.expected, list), question.expected
        assert not self.tokens["cached"], "the expected answers must owe nothing to a cache"
        self.tokens.clear()
        numbers, start, probe = iter(range(self.args.requests)), time.monotonic(), pictures[0][0]
        keys = itertools.islice(itertools.cycle(TENANTS), CLIENTS)
        await asyncio.gather(
            self.disturb(probe), *(self.client(numbers, pictures, k) for k in keys)
        )
        seconds = time.monotonic() - start
        last = await self.answered(probe)
        good = {"the right answer", "the client left", *NAMED_ERRORS}
        # The last third has no restarts.
        before, after = self.memory_mib[len(self.memory_mib) * 2 // 3], self.memory_mib[-1]
        return dict(
            passed=set(self.outcomes) <= good and probe.agrees(last, self.args.rounding),
            outcomes=self.outcomes,
            faults=self.faults,
            tokens=self.tokens,
            seconds=round(seconds),
            slowest_request_s=round(self.slowest_s, 1),
            memory_mib=Counter(after),
            late_growth_mib=Counter({t: after[t] - before[t] for t in after.keys() & before}),
        )


async def drive(args, server, port):
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as http:
        return await Soak(args, psutil.Process(server.pid), http).run()


def soak_one_server(args, folder, options):
    port = free_port()
    # Small caches fill early, so that memory that still grows is a leak.
    defaults = "--tp=2 --encoders=2 --stall-timeout=5 --kv-cache-tokens=16384 --feature-cache-mib=8"
    command = [sys.executable, "-m", "chiasm", "serve", folder / "model", *defaults.split()]
    command += ["--feature-buffer-mib=4", f"--api-keys-file={folder / 'keys'}", "--no-access-log"]
    command += [f"--port={port}", "--grpc-port=0", *options]
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) as server:
        try:
            return asyncio.run(drive(args, server, port))
        finally:
            server.terminate()


def share_of(args, index):
    """One server's part of the requests and the faults."""
    requests, faults = (len(range(index, n, args.servers)) for n in (args.requests, args.faults))
    changes = {"requests": requests, "faults": faults, "seed": args.seed + index}
    return argparse.Namespace(**vars(args) | changes)


def combined(results):
    """Counts are added up. Times and sizes are the largest of any server."""
    total = {"passed": all(result["passed"] for result in results), "servers": len(results)}
    for name in ("outcomes", "faults", "tokens"):
        total[name] = sum((result[name] for result in results), Counter())
    for name in ("seconds", "slowest_request_s"):
        total[name] = max(result[name] for result in results)
    for name in ("memory_mib", "late_growth_mib"):
        titles = sorted({title for result in results for title in result[name]})
        total[name] = {title: max(result[name][title] for result in results) for title in titles}
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--model", choices=MODELS, default="qwen3.5")
    parser.add_argument("--requests", type=int, default=200_000)
    parser.add_argument("--faults", type=int, default=24)
    servers = max(1, len(os.sched_getaffinity(0)) // CORES_PER_SERVER)
    parser.add_argument("--servers", type=int, default=servers)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounding", type=float, default=1e-3, help="of a log-probability")
    args, options = parser.parse_known_args()
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(args.servers, spawn) as pool:
        MODELS[args.model]((folder := Path(name)) / "model")
        (folder / "keys").write_text("".join(f"{key} {rest}\n" for key, rest in TENANTS.items()))
        shares = [share_of(args, index) for index in range(args.servers)]
        runs = [pool.submit(soak_one_server, share, folder, options) for share in shares]
        result = combined([run.result() for run in runs])
    print(json.dumps(result))
    sys.exit(not result["passed"])


if __name__ == "__main__":
    main()
