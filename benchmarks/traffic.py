"""Measures traffic that load.py's fixed workloads leave out. It takes about a minute on an H200.

    python -m benchmarks.traffic http://127.0.0.1:23333

sampled   load.py's chat with the sampling that model cards recommend, as a share of greedy chat
json      the same, greedy, with a JSON schema
small     128 clients, each with a new picture of 32 to 448 pixels a side, and 8 tokens out
bursts    8 photos at a time, each with 16 questions at once, and 16 tokens out

`gpu_busy` is the share of the time in which this host's first GPU ran a kernel, from nvidia-smi.
Start the server with --no-speculation, since random weights loop when they are greedy.
"""

import argparse
import asyncio
import base64
import contextlib
import io
import json
import shutil
import statistics
import subprocess

import aiohttp

from benchmarks.load import Inputs, Server

SAMPLED = dict(temperature=0.7, top_k=20, top_p=0.8, presence_penalty=1.5, repetition_penalty=1.05)
_FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "kind": {"enum": ["goods", "service", "discount"]},
    "quantity": {"type": "integer", "minimum": 0, "maximum": 9999},
    "taxed": {"type": "boolean"},
}
_ITEM = dict(type="object", properties=_FIELDS, required=list(_FIELDS), additionalProperties=False)
# So many items that every answer runs to its limit. A random model would never end a string that
# had no limit, and those are the cheapest place in a grammar.
_SCHEMA = {"type": "array", "items": _ITEM, "minItems": 50}
JSON = dict(
    response_format={"type": "json_schema", "json_schema": {"name": "items", "schema": _SCHEMA}},
    ignore_eos=False,
)


@contextlib.contextmanager
def watching_gpu(result):
    if not shutil.which("nvidia-smi"):
        yield
        return
    query = "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--id=0", "-lms", "100"
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True) as monitor:
        try:
            yield
        finally:
            monitor.terminate()
        shares = [int(word) / 100 for word in monitor.communicate()[0].split() if word.isdigit()]
    # A reading covers some time before it, so the first ones include the wait for the load.
    if shares := shares[len(shares) // 4 :]:
        result["gpu_busy"] = round(statistics.mean(shares), 2)


async def measure(server, requests, clients):
    with watching_gpu(result := {}):
        replies, seconds = await server.drain(requests, clients)
    result["requests_per_s"] = round(len(replies) / seconds, 1)
    return result | {"tokens_per_s": round(sum(reply.tokens for reply in replies) / seconds)}


async def chat(server, inputs, fields, clients):
    def requests(count, words, tokens):
        plain = (json.loads(server.request([inputs.text(words)], tokens)[0]) for _ in range(count))
        return [(json.dumps(body | fields).encode(), tokens) for body in plain]

    await server.drain(requests(clients, 16, 16), clients)
    return await measure(server, requests(2 * clients, 512, 256), clients)


def small_picture(inputs):
    (x, y), size = divmod(next(inputs.corners), 900), inputs.rng.choices(range(32, 449), k=2)
    inputs.scene.crop((x, y, x + size[0], y + size[1])).save(file := io.BytesIO(), "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


async def main(args):
    inputs, clients = Inputs(None), args.clients
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector) as http:
        server, greedy = Server(http, args.url, None), None
        for name, fields in {"greedy": {}, "sampled": SAMPLED, "json": JSON}.items():
            result = await chat(server, inputs, fields, clients)
            greedy = greedy or result["tokens_per_s"]
            result["of_greedy"] = round(result["tokens_per_s"] / greedy, 3)
            print(name, json.dumps(result), flush=True)

        pictures = [small_picture(inputs) for _ in range(8 * clients)]
        small = [server.request([picture, inputs.text(16)], 8) for picture in pictures]
        print("small", json.dumps(await measure(server, small, clients)), flush=True)

        photos = inputs.photos(-(-clients // 4))
        bursts = [server.request([p, inputs.text(16)], 16) for p in photos for _ in range(16)]
        print("bursts", json.dumps(await measure(server, bursts, clients)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url")
    parser.add_argument("--clients", type=int, default=128)
    asyncio.run(main(parser.parse_args()))
