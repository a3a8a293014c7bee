"""Shows how time and host memory grow at ten times the pixels, pages, prompt and queue.

    python -m benchmarks.growth http://127.0.0.1:23333 PID_OF_CHIASM_SERVE

It is for a Qwen shape with a --session-len of 131072, and takes under half a minute on an H200.
Memory is the most that all of the server's processes together gained during a load. Attention's
work grows with the square of a prompt's length, and of a picture's pixels.
"""

import argparse
import asyncio
import base64
import contextlib
import io
import resource
from functools import partial

import aiohttp
import psutil

from benchmarks.documents import page_of_text, pdf_of
from benchmarks.load import Inputs, Server

_POLL_S = 0.1


def picture(server, inputs, pixels):
    """The bytes after its end make it new to every cache."""
    side = round(pixels**0.5)
    inputs.scene.resize((side, side)).save(file := io.BytesIO(), "JPEG", quality=88)
    data = base64.b64encode(file.getvalue() + inputs.rng.randbytes(8)).decode()
    part = {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64," + data}}
    return [server.request([part], 2)]


def document(server, inputs, pages):
    data = base64.b64encode(pdf_of([page_of_text(inputs.rng) for _ in range(pages)])).decode()
    part = {"type": "file", "file": {"file_data": "data:application/pdf;base64," + data}}
    return [server.request([part], 2)]


def prompt(server, inputs, tokens):
    return [server.request([inputs.text(tokens)], 2)]


def queue(server, inputs, count):
    return [server.request([inputs.text(16)], 8) for _ in range(count)]


# Each load, and its smaller size.
LOADS = {
    "pixels": (picture, 1_200_000),
    "pages": (document, 2),
    "prompt tokens": (prompt, 12_800),
    "requests at once": (queue, 400),
}


async def measure(server, requests, launcher):
    """Seconds, and the peak gain in bytes."""

    def resident():
        total = 0
        for process in launcher.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):  # a document's workers come and go
                total += process.memory_info().rss
        return total

    before = peak = resident()
    running = asyncio.ensure_future(server.drain(requests, len(requests)))
    while not running.done():
        await asyncio.wait([running], timeout=_POLL_S)
        peak = max(peak, resident())
    return running.result()[1], peak - before


async def main(args):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    inputs = Inputs(None)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        server = Server(http, args.url, None)
        for name, (load, size) in LOADS.items():
            make, size = partial(load, server, inputs), max(1, round(size * args.scale))
            await server.drain(make(size), size)
            for count in (size, 10 * size):
                seconds, gained = await measure(server, make(count), psutil.Process(args.pid))
                print(f"{count} {name}: {1e3 * seconds:.0f} ms, {gained >> 20:+} MiB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url")
    parser.add_argument("pid", type=int)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    asyncio.run(main(parser.parse_args()))
