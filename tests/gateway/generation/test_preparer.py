"""How requests share the threads that prepare them."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from chiasm.models.tokenizer import Tokenizer

# More than asyncio has threads on any host.
LONG_PROMPTS = 33


def test_a_short_prompt_passes_any_number_of_long_ones(scripted, monkeypatch):
    encode, begun, gate = Tokenizer.encode, threading.Event(), threading.Event()

    def held_if_long(self, pieces):
        if any(len(str(piece)) > 1000 for piece in pieces):
            begun.set()
            gate.wait(60)
        return encode(self, pieces)

    def tokenize(text, timeout_s=60):
        return scripted.http.post("/tokenize", json={"prompt": text}, timeout=timeout_s)

    monkeypatch.setattr(Tokenizer, "encode", held_if_long)
    with ThreadPoolExecutor(LONG_PROMPTS) as pool:
        long = pool.map(tokenize, ["a" * 40_000] * LONG_PROMPTS)
        try:
            assert begun.wait(30)
            time.sleep(1)  # for the others to take what threads they can
            assert tokenize("Hi", timeout_s=10).is_success
        finally:
            gate.set()
        assert all(reply.is_success for reply in long)
