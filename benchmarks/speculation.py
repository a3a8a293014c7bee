"""Measures what speculation gains where a prediction is good, and costs where it is not.

    python -m benchmarks.qwen qwen3.5-9b /dev/shm/model --flat-head
    chiasm serve /dev/shm/model --port 24000 --kv-cache-tokens 400000 --no-speculation &
    chiasm serve /dev/shm/model --port 24010 --kv-cache-tokens 400000 &
    python -m benchmarks.speculation http://127.0.0.1:24000 http://127.0.0.1:24010

The first server answers load.py's requests. Then the second gets the same ones, each with a
prediction made from its answer: with every tenth token changed, or such that every draft is wrong.

Random weights need three precautions, none of which the server knows of:

- Their text does not tokenize back to the same ids, so predictions are sent as ids.
- Their greedy answers loop, which flatters n-grams. So answers are sampled, with fixed seeds.
- In 16 bits another batch rounds differently. Once that changes a token, the rest of the answer
  changes too, and the prediction is useless. --flat-head shrinks the logits until the seed alone
  picks nearly every token, at the same cost. --batch-invariant on both servers works too.

`same_tokens` is the share of positions at which the two servers agree. Unless it is near 1, the
speed-up is understated. For acceptance with real weights, see benchmarks/acceptance.py.
"""

import argparse
import asyncio
import io
import json
import random
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import aiohttp

from benchmarks.load import Inputs

# The server finds its place in a prediction by a match of this many tokens, or by a shorter one
# within this distance of its last place.
_MATCH_TOKENS, _NEAR_TOKENS = 3, 128


class Answer(NamedTuple):
    ids: list[int]
    # After the first token.
    tokens_per_s: float
    accepted: int
    rejected: int


class Run(NamedTuple):
    answers: list[Answer]
    # With one client, the median rate after the first token. With more, that of the whole run.
    tokens_per_s: float


def other(token: int) -> int:
    return token - 1 if token else 1


def every_tenth_changed(ids: list[int]) -> list[int]:
    return [other(token) if at % 10 == 9 else token for at, token in enumerate(ids)]


def always_wrong(ids: list[int]) -> list[int]:
    """Matches just long enough to be drafted from, again and again. Noise would never be."""
    prediction = [other(ids[0])] * _NEAR_TOKENS
    for at in range(_MATCH_TOKENS, len(ids), _MATCH_TOKENS):
        prediction += [*ids[at - _MATCH_TOKENS : at], other(ids[at]), other(ids[at])]
    return prediction


class Workload(NamedTuple):
    content: Callable[[Inputs], list[dict]]
    requests: int
    clients: int
    tokens: int
    predictions: list[Callable[[list[int]], list[int]]]


WORKLOADS = {
    "solo": Workload(
        lambda i: [*i.photos(1), i.text(32)], 3, 1, 256, [every_tenth_changed, always_wrong]
    ),
    "pages": Workload(lambda i: [i.page(), i.text(32)], 64, 32, 768, [every_tenth_changed]),
    "chat": Workload(lambda i: [i.text(512)], 256, 128, 256, [always_wrong]),
}


async def ask(http: aiohttp.ClientSession, url: str, body: bytes) -> Answer:
    ids, first, usage = [], None, {}
    headers = {"Content-Type": "application/json"}
    async with http.post(
        f"{url}/v1/chat/completions", data=io.BytesIO(body), headers=headers
    ) as reply:
        if reply.status != 200:
            raise RuntimeError(f"HTTP {reply.status}: {await reply.text()}")
        async for line in reply.content:
            if not line.startswith(b"data: {"):
                continue
            if "error" in (event := json.loads(line[6:])):
                raise RuntimeError(event["error"])
            usage = event["usage"] or usage
            for choice in event["choices"]:
                ids += choice["token_ids"]
                first = first or (time.perf_counter(), len(ids))
    began, before = first
    details = usage["completion_tokens_details"]
    counts = (details[f"{kind}_prediction_tokens"] for kind in ("accepted", "rejected"))
    return Answer(ids, (len(ids) - before) / (time.perf_counter() - began), *counts)


async def run(http: aiohttp.ClientSession, url: str, requests: list[dict], clients: int) -> Run:
    gate = asyncio.Semaphore(clients)
    # No run may find the prompts or the pictures of another in a cache.
    salt = {"cache_salt": random.randbytes(8).hex()}
    bodies = [json.dumps(request | salt).encode() for request in requests]

    async def one(body: bytes) -> Answer:
        async with gate:
            return await ask(http, url, body)

    began = time.perf_counter()
    answers = await asyncio.gather(*map(one, bodies))
    overall = sum(len(answer.ids) for answer in answers) / (time.perf_counter() - began)
    alone = statistics.median(answer.tokens_per_s for answer in answers)
    return Run(answers, alone if clients == 1 else overall)


def compare(plain: Run, fast: Run) -> dict:
    pairs = list(zip(plain.answers, fast.answers, strict=True))
    same = [a == b for one, two in pairs for a, b in zip(one.ids, two.ids, strict=True)]
    return dict(
        speed_up=round(fast.tokens_per_s / plain.tokens_per_s, 3),
        tokens_per_s=round(fast.tokens_per_s),
        without=round(plain.tokens_per_s),
        tokens=len(same),
        accepted=sum(answer.accepted for answer in fast.answers),
        rejected=sum(answer.rejected for answer in fast.answers),
        same_tokens=round(statistics.fmean(same), 4),
        same_answers=f"{sum(one.ids == two.ids for one, two in pairs)}/{len(pairs)}",
    )


async def measure(http: aiohttp.ClientSession, args: argparse.Namespace, name: str) -> None:
    workload, inputs = WORKLOADS[name], Inputs(args.seed)
    settings = dict(
        max_tokens=args.tokens or workload.tokens,
        temperature=2,
        top_k=0,
        top_p=1,
        ignore_eos=True,
        return_token_ids=True,
        stream=True,
        stream_options=dict(include_usage=True),
    )
    requests = [
        dict(settings, messages=[dict(role="user", content=workload.content(inputs))], seed=seed)
        for seed in range(min(args.requests, workload.requests))
    ]
    for url in (args.without, args.url):
        await run(http, url, [requests[0] | {"max_tokens": 8}], 1)
    plain = await run(http, args.without, requests, workload.clients)
    for predict in workload.predictions:
        guesses = (dict(type="content", token_ids=predict(answer.ids)) for answer in plain.answers)
        guessed = [r | {"prediction": guess} for r, guess in zip(requests, guesses, strict=True)]
        fast = await run(http, args.url, guessed, workload.clients)
        print(name, predict.__name__, json.dumps(compare(plain, fast)), flush=True)


async def main(args: argparse.Namespace) -> None:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=args.timeout),
    ) as http:
        for name in args.only:
            await measure(http, args, name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("without", help="the URL of a server with --no-speculation")
    parser.add_argument("url", help="that of one with speculation")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--requests", type=int, default=256, help="at most, in each workload")
    parser.add_argument("--tokens", type=int, help="in each answer; default: the workload's")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=180, help="seconds for one request")
    asyncio.run(main(parser.parse_args()))
