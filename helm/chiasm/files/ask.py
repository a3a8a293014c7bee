"""`helm test`: waits for /health, and asks one question. Arguments: URL, image or text, seconds."""

import base64
import io
import os
import re
import sys
import time

import httpx
from PIL import Image


def problem(client: httpx.Client) -> str | None:
    try:
        reply = client.get("/health", timeout=10)
    except httpx.TransportError as error:
        return f"The gateway cannot be reached: {error!r}"
    return None if reply.is_success else reply.text


def main(url: str, kind: str, patience_s: str) -> None:
    keys = re.findall(r"[!-+\--~]+", re.sub(r"(?m)^\W*?#.*", "", os.environ.get("KEYS", "")))
    headers = {"Authorization": f"Bearer {keys[0]}"} if keys else {}
    # The certificate is for clients outside, and need not name the Service.
    client = httpx.Client(base_url=url, headers=headers, verify=False, trust_env=False, timeout=600)
    deadline, shown = time.monotonic() + float(patience_s), None
    while found := problem(client):
        if time.monotonic() > deadline:
            sys.exit(f"Not healthy after {patience_s} s: {found}")
        if found != shown:
            print(shown := found, flush=True)
        time.sleep(1)

    content: list[object] = [{"type": "text", "text": "Name a colour."}]
    if kind == "image":
        # Noise that no cache has seen, so that an encoder has to work.
        file, noise = io.BytesIO(), Image.frombytes("RGB", (64, 64), os.urandom(3 * 64 * 64))
        Image.blend(Image.new("RGB", noise.size, "red"), noise, 0.1).save(file, "PNG")
        picture = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        content.insert(0, {"type": "image_url", "image_url": {"url": picture}})
    messages = [{"role": "user", "content": content}]
    body = {"messages": messages, "max_tokens": 16, "temperature": 0, "max_dynamic_patch": 1}
    reply = client.post("/v1/chat/completions", json=body)
    if not reply.is_success:
        sys.exit(f"The request failed with {reply.status_code}: {reply.text}")
    print("Answer:", ascii(reply.json()["choices"][0]["message"]["content"]))
    print("Usage:", reply.json()["usage"])
    print("Timing:", reply.headers["server-timing"])


if __name__ == "__main__":
    main(*sys.argv[1:])
