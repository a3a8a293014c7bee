"""Sends image requests while encoders and ranks are killed and frozen, and clients leave.

    python -m benchmarks.soak --requests 44847 --device cpu --dtype float32

Options that this script does not know go to `chiasm serve`. It fails unless every request ends in
the answer of an undisturbed run or in a named error, and the server still answers at the end.
"""

import argparse
import asyncio
import base64
import contextlib
import io
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from PIL import Image
from safetensors.torch import load_file, save_file

from benchmarks import checkpoint
from chiasm.transport.addresses import free_port

TILE_PX = 56
CLIENTS = 32
QUESTIONS = 256
ANSWER_TOKENS = 6
# The longest that any request may take, faults included.
PATIENCE_S = 120
NAMED_ERRORS = {"backend_unavailable", "timeout", "overloaded"}


def write_model(folder):
    """The tiny shape, with tiles of 4 × 4 patches and so of four feature rows."""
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


class Question:
    def __init__(self, number):
        rng = np.random.default_rng(number)
        pixels = rng.integers(0, 256, (*rng.integers(20, 100, 2), 3), np.uint8)
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG")
        self.file, self.text, self.expected = file.getvalue(), f"Picture {number}?", None

    def body(self, suffix):
        """Bytes after a JPEG's end change its hash but not its pixels, so no cache knows it."""
        url = "data:image/jpeg;base64," + base64.b64encode(self.file + suffix).decode()
        content = [{"type": "image_url", "image_url": url}, {"type": "text", "text": self.text}]
        return dict(
            messages=[{"role": "user", "content": content}],
            max_tokens=ANSWER_TOKENS,
            temperature=0,
            ignore_eos=True,
            stream=True,
            logprobs=True,
            top_logprobs=2,
        )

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
    def __init__(self, args, server, http):
        self.args, self.server, self.http = args, server, http
        self.rng = random.Random(args.seed)
        self.outcomes, self.faults = Counter(), Counter()
        self.memory_mib, self.slowest_s = [], 0

    async def ask(self, body):
        """The answer's tokens, or an error's code."""
        async with self.http.post("/v1/chat/completions", json=body) as response:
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
                    tokens += event["choices"][0]["logprobs"]["content"]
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

    async def client(self, numbers, questions):
        for number in numbers:
            question = self.rng.choice(questions)
            body = question.body(b"" if self.rng.random() < 0.1 else b"%d" % number)
            leaves, start = self.rng.random() < 0.03, time.monotonic()
            try:
                async with asyncio.timeout(self.rng.uniform(0, 0.3) if leaves else PATIENCE_S):
                    answer = await self.ask(body)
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
        plan = (kinds * self.args.faults)[: self.args.faults]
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
        questions = [Question(number) for number in range(min(QUESTIONS, self.args.requests // 10))]
        for question in questions:
            question.expected = await self.ask(question.body(b"undisturbed"))
            assert isinstance(question.expected, list), question.expected
        numbers, start = iter(range(self.args.requests)), time.monotonic()
        clients = [self.client(numbers, questions) for _ in range(CLIENTS)]
        await asyncio.gather(self.disturb(questions[0]), *clients)
        seconds = time.monotonic() - start
        last = await self.answered(questions[0])
        good = {"the right answer", "the client left", *NAMED_ERRORS}
        return dict(
            passed=set(self.outcomes) <= good and questions[0].agrees(last, self.args.rounding),
            outcomes=self.outcomes,
            faults=self.faults,
            seconds=round(seconds),
            slowest_request_s=round(self.slowest_s, 1),
            memory_mib=self.memory_mib,
        )


async def drive(args, server, port):
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as http:
        return await Soak(args, psutil.Process(server.pid), http).run()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--requests", type=int, default=44_847)
    parser.add_argument("--faults", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounding", type=float, default=1e-3, help="of a log-probability")
    args, options = parser.parse_known_args()
    port = free_port()
    # Small caches fill early, so that memory that still grows is a leak.
    defaults = "--tp=2 --encoders=2 --stall-timeout=5 --kv-cache-tokens=4096 --feature-cache-mib=8"
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        command = [sys.executable, "-m", "chiasm", "serve", folder, *defaults.split()]
        command += ["--feature-buffer-mib=1", f"--port={port}", "--grpc-port=0", *options]
        with subprocess.Popen(command) as server:
            try:
                result = asyncio.run(drive(args, server, port))
            finally:
                server.terminate()
    print(json.dumps(result))
    sys.exit(not result["passed"])


if __name__ == "__main__":
    main()
