"""A stand-in for the LLM service that says what a test tells it to, at almost no cost.

Like the real one, it says nothing that a request's grammar forbids: it fails the request instead.
"""

import contextlib
import queue
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from chiasm.models.adapters import open_adapters
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.tokenizer import load_tokenizer
from chiasm.options import CommonOptions
from chiasm.transport import codec
from chiasm.v1 import llm_pb2, llm_pb2_grpc
from tests.support.gateways import gateway_in_process

MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def with_markup_tokens(tiny, folder):
    """The tiny checkpoint without weights, with one token for each tag, as Qwen has."""
    shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens([AddedToken(text, normalized=False) for text in MARKUP])
    backend.save(str(folder / "tokenizer.json"))
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"vocab_size": 2048', '"vocab_size": 2052'))
    return folder


class Vocabulary:
    """A tokenizer in the shape that llguidance asks for."""

    bos_token_id = None

    def __init__(self, tokenizer, size):
        self.tokens = [*map(tokenizer.bytes_of, range(size)), b"<end>"]
        self.eos_token_id = size
        self.special_token_ids = [*tokenizer.controls.values(), size]
        self._tokenizer = tokenizer

    def __call__(self, text):
        return self._tokenizer.encode([text + ""])


class ScriptedLlm(llm_pb2_grpc.LlmServiceServicer):
    """Each submission gets the next of `scripts`, and the last one again when they run out.

    A script is a text, which the end-of-turn token follows, or a list of ids. While `hold` is a
    number, an answer stops after that many tokens and never ends. A prediction is
    compared with the answer position by position.
    """

    def __init__(
        self, model, *, max_model_len=8192, weights="a", lora_modules=None, speculates=False
    ):
        checkpoint = Checkpoint.open(str(model))
        self.tokenizer = load_tokenizer(checkpoint)
        self.speculates = speculates
        self.say("Hello.")
        identity = replace(checkpoint.identity(weights=False), weights_digest=weights)
        adapters = CommonOptions(lora_modules=lora_modules).adapters()
        self._identity = open_adapters(adapters).identify(identity)
        self._max_model_len = max_model_len
        size = max(self.tokenizer.encode(MARKUP) + list(self.tokenizer.controls.values())) + 1
        self._vocabulary = LLTokenizer(TokenizerWrapper(Vocabulary(self.tokenizer, size)))
        self._server = grpc.server(ThreadPoolExecutor(16))
        llm_pb2_grpc.add_LlmServiceServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._server.stop(0).wait()

    def say(self, *scripts):
        self.scripts, self.hold = list(scripts), None
        self.submits, self.cancelled, self.image_bytes = [], [], 0
        # The ids of each Predict message.
        self.predictions = []

    @property
    def prompt(self):
        """The text of the last prompt."""
        return self.tokenizer.decode(list(self.submits[-1].prompt_ids))

    def Info(self, request, context):
        return llm_pb2.LlmServiceInfoResponse(
            model=codec.identity_to_message(self._identity),
            max_model_len=self._max_model_len,
            speculates=self.speculates,
        )

    def Generate(self, requests, context):
        submitted = queue.SimpleQueue()

        def read():
            with contextlib.suppress(grpc.RpcError):
                for request in requests:
                    images = [*request.submit.images, *request.share.images]
                    self.image_bytes += sum(len(part.data) for part in [*images, request.payload])
                    if request.HasField("submit"):
                        self.submits.append(request.submit)
                        submitted.put(request)
                    elif request.HasField("predict"):
                        self.predictions.append(request.predict.prediction_ids[:])
                    elif request.HasField("cancel"):
                        self.cancelled.append(request.request_id)
            submitted.put(None)

        threading.Thread(target=read, daemon=True).start()
        while request := submitted.get():
            updates = self._updates(request.request_id, request.submit)
            for start in range(0, len(updates), 1024):
                yield llm_pb2.GenerateResponse(updates=updates[start : start + 1024])

    def _updates(self, request_id, submit):
        script = self.scripts.pop(0) if len(self.scripts) > 1 else self.scripts[0]
        ids, end = script, self.tokenizer.controls["<|im_end|>"]
        if isinstance(script, str):
            ids = [*self.tokenizer.encode([script]), end]
        ids = ids[: submit.max_tokens or None]
        if problem := self._against_grammar(submit.sampling.grammar, ids, end):
            error = {"code": "ERROR_CODE_INVALID_REQUEST", "message": problem}
            return [{"request_id": request_id, "error": error}]
        common = {"request_id": request_id}
        if submit.sampling.HasField("top_logprobs"):
            top = range(300, 300 + submit.sampling.top_logprobs)
            common["logprobs"] = {"logprob": -1, "top_ids": top, "top_logprobs": [-2] * len(top)}
        updates = [common | {"token_id": token} for token in ids[len(submit.output_ids) :]]
        for update, guess in zip(
            updates, submit.prediction_ids[len(submit.output_ids) :], strict=False
        ):
            update[
                f"{'accepted' if guess == update['token_id'] else 'rejected'}_prediction_tokens"
            ] = 1
        updates[0]["prefill"] = {}
        reason = "STOP" if ids[-1] in submit.stop_token_ids else "LENGTH"
        updates[-1]["finish_reason"] = f"FINISH_REASON_{reason}"
        return self._scores(request_id, submit) + updates[: self.hold]

    def _scores(self, request_id, submit):
        if not submit.sampling.HasField("prompt_logprobs"):
            return []
        top = range(300, 300 + submit.sampling.prompt_logprobs)
        score = {"logprob": -3, "rank": 99, "top_ids": top, "top_logprobs": [-2] * len(top)}
        count = len(submit.prompt_ids) - 1
        parts = (min(512, count - start) for start in range(0, count, 512))
        return [{"request_id": request_id, "prompt_logprobs": [score] * part} for part in parts]

    def _against_grammar(self, grammar, ids, end):
        if not grammar:
            return None
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        if matcher.is_error():
            return f"The grammar is broken: {matcher.get_error()}"
        for n, token in enumerate(ids):
            mask = matcher.compute_bitmask()
            if not (matcher.is_accepting() if token == end else mask[token // 8] >> token % 8 & 1):
                return f"The grammar forbids {self.tokenizer.decode(ids[: n + 1])!r}."
            matcher.consume_tokens([] if token == end else [token])
        return None


@contextlib.contextmanager
def scripted_gateway(model, *, max_model_len=8192, speculates=False, **options):
    """A gateway in this process, whose `llm` is a `ScriptedLlm`."""
    with (
        ScriptedLlm(
            model,
            max_model_len=max_model_len,
            lora_modules=options.get("lora_modules"),
            speculates=speculates,
        ) as llm,
        gateway_in_process(model, llm.address, **options) as gateway,
    ):
        gateway.llm = llm
        yield gateway
