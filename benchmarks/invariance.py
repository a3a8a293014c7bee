"""Checks that requests get the same answers, bit for bit, under random load as alone.

    python -m benchmarks.invariance URL [--alone URL] [--requests 1000]

Start the server with --batch-invariant, and with a small --kv-cache-tokens so that it preempts.
Each request first runs by itself and without a cache hit, on the server of --alone if one is given.
Then all run in a random order, in waves of clients. They share pictures and beginnings, continue
each other's conversations, and bring predictions that are partly right.
"""

import argparse
import asyncio
import base64
import io
import json
import random
import sys
import uuid
from collections import Counter

import aiohttp
import numpy as np
from PIL import Image

WAVES = (2, 7, 24, 64)
SAMPLINGS = (
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5},
)


class Requests:
    """Makes random requests from a few pictures and openings, so that many begin alike."""

    def __init__(self, seed, count, most_words, most_px):
        self.rng, self.most_words = random.Random(seed), most_words
        self.pictures = [self._picture(most_px) for _ in range(count // 4 + 1)]
        self.openings = [self.words(most_words) for _ in range(count // 30 + 2)]

    def words(self, most):
        count = self.rng.randint(1, most)
        return "".join(" " + "".join(self.rng.choices("abcdefgh", k=4)) for _ in range(count))

    def _picture(self, most_px):
        sides = [self.rng.randint(most_px // 4, most_px) for _ in "hw"]
        pixels = np.random.default_rng(self.rng.getrandbits(32)).integers(0, 256, (9, 9, 3), "u1")
        Image.fromarray(pixels).resize(sides).save(file := io.BytesIO(), "JPEG")
        url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
        return {"type": "image_url", "image_url": {"url": url}}

    def make(self, earlier):
        """`earlier` has the bodies and answers so far, of which one may be continued."""
        rng, question = self.rng, self.words(self.most_words // 3)
        if earlier and rng.random() < 0.25:
            body, answer = rng.choice(earlier)
            turns = [("assistant", answer["message"]["content"]), ("user", question)]
            messages = body["messages"][:2]
        else:
            parts = [*rng.choices(self.pictures, k=1 + (rng.random() < 0.2))]
            parts.append({"type": "text", "text": question})
            messages, turns = [], [("system", rng.choice(self.openings)), ("user", parts)]
        return dict(
            messages=messages + [{"role": role, "content": content} for role, content in turns],
            max_tokens=rng.choice([1, 4, 8, 8, 12, 12, 16, 70]),
            ignore_eos=True,
            seed=rng.getrandbits(32),
            logprobs=True,
            top_logprobs=3,
            **rng.choice(SAMPLINGS),
        )

    def guess(self, answer):
        """For half of the requests, their own answer with a mistake in it."""
        text = answer["message"]["content"]
        if not text or self.rng.random() < 0.5:
            return {}
        at = self.rng.randrange(len(text))
        return {"prediction": {"type": "content", "content": text[:at] + " aaaa" + text[at:]}}


async def compare(url, alone_url=None, count=1000, seed=0, most_words=300, most_px=500):
    """Counts the requests whose tokens, or only whose log-probabilities, differ under load."""
    requests, alone, counts = Requests(seed, count, most_words, most_px), [], Counter()
    async with aiohttp.ClientSession() as http:

        async def ask(url, body):
            async with http.post(f"{url}/v1/chat/completions", json=body) as response:
                reply = await response.json()
            if "error" in reply:
                raise RuntimeError(reply["error"])
            return reply["choices"][0], reply["usage"]

        async def check(body, expected, salt, clients):
            async with clients:
                await asyncio.sleep(requests.rng.random() / 100)
                answer, usage = await ask(url, body | salt | requests.guess(expected))
            counts["requests"] += 1
            counts["other tokens"] += answer["message"] != expected["message"]
            counts["other log-probabilities"] += answer["logprobs"] != expected["logprobs"]
            counts["cache hits"] += usage["prompt_tokens_details"]["cached_tokens"] > 0
            predicted = usage.get("completion_tokens_details") or {}
            counts["accepted drafts"] += predicted.get("accepted_prediction_tokens") or 0

        for _ in range(count):
            body = requests.make(alone)
            alone.append((body, (await ask(alone_url or url, body | _new_salt()))[0]))
        requests.rng.shuffle(alone)
        salt = _new_salt()
        while alone:
            width = requests.rng.choice(WAVES)
            wave, alone, clients = alone[: 2 * width], alone[2 * width :], asyncio.Semaphore(width)
            await asyncio.gather(*(check(*pair, salt, clients) for pair in wave))
    return dict(counts)


def _new_salt():
    return {"cache_salt": uuid.uuid4().hex}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url")
    parser.add_argument("--alone", help="another replica, which may have --no-speculation")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    counts = asyncio.run(compare(args.url, args.alone, args.requests, args.seed))
    print(json.dumps(counts))
    sys.exit(bool(counts["other tokens"] or counts["other log-probabilities"]))
