"""Shows how time and host memory grow at ten times the prompt, the images and the queue.

    python -m benchmarks.growth http://127.0.0.1:23333 PID_OF_CHIASM_SERVE

It needs a --session-len of 16384 or more, and a shape with the full vocabulary, such as tiny-wordy.
"""

import asyncio
import resource
import sys

import aiohttp
import psutil

from benchmarks.load import Inputs, Server


def resident_mib(pid):
    return sum(child.memory_info().rss for child in psutil.Process(pid).children(True)) >> 20


async def main(url, pid):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    inputs = Inputs(None)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        server = Server(http, url, None)

        def images(count):
            photos = inputs.photos(count)
            for photo in photos:
                photo["image_url"]["max_dynamic_patch"] = 2
            return [server.request(photos, 2)]

        loads = {
            "prompt tokens": (1500, lambda n: [server.request([inputs.text(n)], 2)]),
            "images of 3 tiles": (2, images),
            "requests": (400, lambda n: [server.request([inputs.text(16)], 8) for _ in range(n)]),
        }
        for name, (size, make) in loads.items():
            await server.drain(make(size), size)
            for count in (size, 10 * size):
                before = resident_mib(pid)
                _, seconds = await server.drain(make(count), count)
                print(f"{count} {name}: {1e3 * seconds:.0f} ms, {resident_mib(pid) - before:+} MiB")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
