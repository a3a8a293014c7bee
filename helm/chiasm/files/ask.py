"""`helm test`: waits for /health, and asks one question. Arguments: URL, image or text, seconds."""

import asyncio
import base64
import io
import os
import re
import sys
import time

import aiohttp
from PIL import Image


async def problem(client: aiohttp.ClientSession) -> str | None:
    try:
        async with client.get("/health", timeout=aiohttp.ClientTimeout(10)) as reply:
            return None if reply.ok else await reply.text()
    except (aiohttp.ClientError, TimeoutError) as error:
        return f"The gateway cannot be reached: {type(error).__name__}: {error}"


async def wait_until_healthy(client: aiohttp.ClientSession, timeout_s: float) -> None:
    deadline, shown = time.monotonic() + timeout_s, None
    while found := await problem(client):
        if time.monotonic() > deadline:
            sys.exit(f"Not healthy after {timeout_s:g} s: {found}")
        if found != shown:
            print(shown := found, flush=True)
        await asyncio.sleep(1)


async def ask(client: aiohttp.ClientSession, kind: str) -> None:
    content: list[object] = [{"type": "text", "text": "Name a colour."}]
    if kind == "image":
        # Noise that no cache has seen, so that an encoder has to work.
        file, noise = io.BytesIO(), Image.frombytes("RGB", (64, 64), os.urandom(3 * 64 * 64))
        Image.blend(Image.new("RGB", noise.size, "red"), noise, 0.1).save(file, "PNG")
        picture = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        content.insert(0, {"type": "image_url", "image_url": {"url": picture}})
    messages = [{"role": "user", "content": content}]
    body = {"messages": messages, "max_tokens": 16, "temperature": 0, "max_dynamic_patch": 1}
    async with client.post("/v1/chat/completions", json=body) as reply:
        if not reply.ok:
            sys.exit(f"The request failed with {reply.status}: {await reply.text()}")
        answer = await reply.json()
    message = answer["choices"][0]["message"]
    print("Answer:", ascii(message["content"] or message.get("reasoning_content")))
    print("Usage:", answer["usage"])
    print("Timing:", reply.headers["server-timing"])


async def main(url: str, kind: str, timeout_s: str) -> None:
    keys = re.findall(r"[!-+\--~]+", re.sub(r"(?m)^\W*?#.*", "", os.environ.get("KEYS", "")))
    async with aiohttp.ClientSession(
        url,
        headers={"Authorization": f"Bearer {keys[0]}"} if keys else {},
        # The certificate is for clients outside, and need not name the Service.
        connector=aiohttp.TCPConnector(ssl=False),
        timeout=aiohttp.ClientTimeout(600),
    ) as client:
        await wait_until_healthy(client, float(timeout_s))
        await ask(client, kind)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
