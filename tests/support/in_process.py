"""All three services inside the test's own process, with threads for ranks.

That costs a small part of what `chiasm serve` does. With `overlap`, the CPU runs the step loop as a
GPU does: each step is padded to a bucket, and planned before the last one's tokens are read.
"""

import asyncio
import contextlib
import os
import queue
import tempfile
import threading
from types import SimpleNamespace
from unittest import mock

import grpc
import msgspec
import torch

from chiasm.models import describe
from chiasm.models.checkpoint import Checkpoint
from chiasm.options import (
    CommonOptions,
    ComputeOptions,
    DType,
    EncoderOptions,
    LlmOptions,
    NodeOptions,
)
from chiasm.runtime import heap
from chiasm.v1 import encoder_pb2_grpc, llm_pb2_grpc
from chiasm_encoder import service as encoder_service
from chiasm_llm import service as llm_service
from chiasm_llm.messages import Failed, RankConfig
from chiasm_llm.nodes import local
from chiasm_llm.rank import link, startup
from chiasm_llm.rank.builder import RunnerBuilder
from chiasm_llm.rank.engine import Engine
from tests.support.gateways import gateway_in_process, in_background
from tests.support.servers import Server, eventually


class _Ended(Exception):
    """Unwinds a rank's thread, where a process would exit."""


class _ThreadGroup:
    """`Group`'s collectives, between threads."""

    def __init__(self, rank, mailboxes):
        self.rank, self.size, self._mailboxes = rank, len(mailboxes), mailboxes

    def _gather(self, value):
        for mailbox in self._mailboxes[self.rank]:
            mailbox.put(value.clone() if torch.is_tensor(value) else value)
        values = [row[self.rank].get() for row in self._mailboxes]
        if any(value is _Ended for value in values):
            raise _Ended
        return values

    def sum(self, tensor):
        return tensor.copy_(sum(self._gather(tensor)))

    def join_columns(self, part, widths):
        return torch.cat(self._gather(part), 1)

    def copy_from_first(self, tensor):
        tensor.copy_(self._gather(tensor)[0])

    def least(self, value):
        return min(self._gather(value))

    def merge(self, own):
        return {key: value for entries in self._gather(own) for key, value in entries.items()}

    def receive_plan(self, plan=None):
        return self._gather(plan)[0]

    send_plan = receive_plan


class _ThreadLink(link.Link):
    def _beat(self):
        with contextlib.suppress(_Ended):
            super()._beat()


class _Rank(threading.Thread):
    """Stands in for a rank's `Popen`."""

    def __init__(self, arguments, mailboxes):
        super().__init__(daemon=True)
        self._config = msgspec.json.decode(arguments[0], type=RankConfig)
        self._link, self._mailboxes = _ThreadLink(os.dup(self._config.link_fd)), mailboxes
        self.start()

    def run(self):
        with contextlib.suppress(_Ended):
            try:
                startup.run_rank(self._config, self._link)
            except _Ended:
                pass
            except Exception as error:
                self._link.send(Failed(repr(error)))
                raise

    def poll(self):
        return None if self.is_alive() else 0

    def kill(self):
        self._link._socket.shutdown(2)
        for mailbox in self._mailboxes[self._config.rank]:
            mailbox.put(_Ended)


def _end(_):
    raise _Ended


# For good, since a heartbeat may outlive its server. Only threads ever use it in this process.
link.os = SimpleNamespace(_exit=_end)


@contextlib.contextmanager
def _ranks_as_threads(tp, overlap):
    mailboxes = [[queue.SimpleQueue() for _ in range(tp)] for _ in range(tp)]
    packer, run = RunnerBuilder.packer, Engine.run
    with (
        mock.patch.object(local, "spawn", lambda _, arguments, **__: _Rank(arguments, mailboxes)),
        mock.patch.object(startup, "join_group", lambda c, *_: _ThreadGroup(c.rank, mailboxes)),
        mock.patch.object(RunnerBuilder, "packer", lambda *a, **_: packer(*a, bucketed=overlap)),
        mock.patch.object(Engine, "run", lambda self, **_: run(self, overlap=overlap)),
        mock.patch.object(heap, "freeze"),
    ):
        yield


@contextlib.contextmanager
def _running(service):
    async def start():
        return asyncio.ensure_future(service)

    async def stop():
        task.cancel()
        await asyncio.wait([task])

    task = in_background(start()).result()
    try:
        yield task
    finally:
        in_background(stop()).result(60)


def _await_ready(info, task):
    def is_ready():
        if task.done():
            task.result()
        with contextlib.suppress(grpc.RpcError):
            return info()

    eventually(is_ready, 120)


@contextlib.contextmanager
def services_in_process(
    model, *, overlap=True, dtype="float32", lora_modules=None, batch_invariant=False, **llm_options
):
    """Yields clients of the LLM service and its encoder, without a gateway."""
    common, own = CommonOptions(drain_timeout=0, lora_modules=lora_modules), EncoderOptions()
    compute = ComputeOptions(
        device="cpu", dtype=DType(dtype), canary_interval=1e5, batch_invariant=batch_invariant
    )
    llm = LlmOptions(**{"kv_cache_tokens": 8192, "max_batch_size": 16} | llm_options)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        inner = _InnerServices(f"unix:{folder}/llm", f"unix:{folder}/encoder")
        with _ranks_as_threads(llm.tp, overlap):
            if describe(Checkpoint.open(str(model))).vision:
                serve = encoder_service.serve(
                    str(model), inner.encoder_address, None, common, compute, own
                )
                _await_ready(inner.encoder_info, stack.enter_context(_running(serve)))
            encoders = llm_service.Encoders(inner.encoder_address, False, 0, own)
            settings = llm_service.LlmSettings(
                str(model), inner.llm_address, None, encoders, common, compute, llm, NodeOptions()
            )
            _await_ready(inner.load, stack.enter_context(_running(llm_service.serve(settings))))
        yield inner


@contextlib.contextmanager
def serving_in_process(model, *, lora_modules=None, **options):
    """Yields a gateway's clients, with `Server`'s view of the inner services."""
    with (
        services_in_process(model, lora_modules=lora_modules, **options) as inner,
        gateway_in_process(model, inner.llm_address, lora_modules=lora_modules) as gateway,
    ):
        for name in ("load", "encoder_info", "wait_until_idle"):
            setattr(gateway, name, getattr(inner, name))
        yield gateway


class _InnerServices:
    load, encoder_info, wait_until_idle = Server.load, Server.encoder_info, Server.wait_until_idle

    def __init__(self, llm_address, encoder_address):
        self.llm_address, self.encoder_address = llm_address, encoder_address
        quick = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
        self.llm = llm_pb2_grpc.LlmServiceStub(grpc.insecure_channel(llm_address, quick))
        self.encoder = encoder_pb2_grpc.EncoderServiceStub(
            grpc.insecure_channel(encoder_address, quick)
        )
