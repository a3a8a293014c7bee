"""Two encoders and two LLM replicas behind one gateway, which come and go."""

import asyncio
import contextlib
import dataclasses
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from chiasm.core.errors import ChiasmError, FatalError
from chiasm.core.generation import Image
from chiasm.models.checkpoint import Checkpoint, Identity
from chiasm.transport import codec
from chiasm.v1 import encoder_pb2, encoder_pb2_grpc, llm_pb2, llm_pb2_grpc
from chiasm_llm.front.encoder_client import EncoderClient
from chiasm_llm.front.fetcher import Fetcher
from chiasm_llm.front.intake import CheckedImage
from chiasm_llm.front.timeline import Timeline
from tests.support.crafting import crafted
from tests.support.pictures import image_part, picture, user, words
from tests.support.ports import free_port
from tests.support.reference import tokens_of
from tests.support.servers import (
    CPU_FLOAT32,
    NO_CANARY,
    Gateway,
    Process,
    error_of,
    eventually,
    failure_of,
)


class Service:
    def __init__(self, stack, module, *arguments):
        self.address = f"127.0.0.1:{free_port()}"
        self._stack, self._command = stack, (module, *arguments, f"--listen={self.address}")
        self.process = stack.enter_context(Process(*self._command))

    def info(self):
        with grpc.insecure_channel(self.address) as channel, contextlib.suppress(grpc.RpcError):
            if self._command[0] == "chiasm_llm":
                return llm_pb2_grpc.LlmServiceStub(channel).Info(llm_pb2.LlmServiceInfoRequest(), 5)
            stub = encoder_pb2_grpc.EncoderServiceStub(channel)
            return stub.Info(encoder_pb2.EncoderServiceInfoRequest(), 5)

    def kill(self):
        self.process.popen.kill()
        self.process.popen.wait()

    def revive(self):
        if self.process.popen.poll() is not None:
            self.process = self._stack.enter_context(Process(*self._command))


class Cluster:
    def __init__(self, stack, model):
        self.encoders = [Service(stack, "chiasm_encoder", model, *CPU_FLOAT32) for _ in "ab"]
        targets = f"--encoder={','.join(encoder.address for encoder in self.encoders)}"
        self.llms = [
            Service(stack, "chiasm_llm", model, *CPU_FLOAT32, NO_CANARY, targets) for _ in "ab"
        ]
        targets = f"--llm={','.join(llm.address for llm in self.llms)}"
        self.gateway = stack.enter_context(Gateway("chiasm_gateway", model, targets))
        self._seeds = iter(range(1000, 10**6))

    def heal(self):
        """Restarts what has died, and waits until its callers use it again."""
        for service in self.encoders + self.llms:
            service.revive()
        for service in self.encoders + self.llms:
            service.process.wait_until(service.info)
        self.gateway.wait_until(self.gateway.healthy)
        eventually(lambda: not any(llm.info().encoder_problem for llm in self.llms))
        before, users = [e.info().calls for e in self.encoders], set()

        def all_used():
            with self.gateway.chat([self.new_picture()], max_tokens=9000, stream=True):
                users.update(llm for llm in self.llms if llm.info().load.running)
            calls = [e.info().calls - n for e, n in zip(self.encoders, before, strict=True)]
            return min(calls) >= 4 and len(users) == 2

        eventually(all_used, 100)
        eventually(lambda: not any(llm.info().load.running for llm in self.llms))

    def new_picture(self, *size, **fields):
        return user(image_part(picture(next(self._seeds), *size), **fields))

    def busy_llm(self):
        return eventually(lambda: [llm for llm in self.llms if llm.info().load.running])[0]


@pytest.fixture(scope="module")
def started(tiny):
    """Its last test ends it."""
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, tiny)


@pytest.fixture
def cluster(started):
    started.heal()
    return started


def test_a_conversation_returns_to_its_cache_and_load_spreads(cluster):
    gateway = cluster.gateway
    for opening in [cluster.new_picture() for _ in range(4)] + [
        user(words(n, 200)) for n in (1, 2)
    ]:
        gateway.chat([opening])
        later = [opening, {"role": "assistant", "content": "Yes."}, user("Why?")]
        assert gateway.chat(later).usage.prompt_tokens_details.cached_tokens >= 192

    with contextlib.ExitStack() as streams:
        for _ in range(16):
            streams.enter_context(gateway.chat([user("Same")], max_tokens=30_000, stream=True))
        assert min(llm.info().load.running for llm in cluster.llms) >= 5


def test_services_with_different_models_refuse_each_other(
    cluster, tiny, write_checkpoint, tmp_path
):
    log = failure_of(
        "chiasm_gateway",
        write_checkpoint("tiny-6b"),
        *(f"--llm={cluster.llms[0].address}", f"--port={free_port()}", "--grpc-port=0"),
    )
    assert "different config.json" in log and "same MODEL" in log
    with crafted(tiny, tmp_path / "tuned") as (tensors, _):
        for tensor in tensors.values():
            tensor += 0.01
    arguments = f"--encoder={cluster.encoders[0].address}", "--listen=127.0.0.1:0", *CPU_FLOAT32
    assert "different weights" in failure_of("chiasm_llm", tmp_path / "tuned", *arguments)


def test_a_call_that_is_stuck_in_a_frozen_encoders_socket_fails(cluster, tiny, monkeypatch):
    monkeypatch.setattr("chiasm.transport.replicas._MAX_SILENCE_S", 1.5)
    encoder, identity = cluster.encoders[0], Checkpoint.open(str(tiny)).identity(weights=True)
    # More than the sockets' buffers hold.
    image = CheckedImage(Image(bytes(15 << 20)), b"", 256, None)

    async def fetch():
        client = EncoderClient(encoder.address, identity, 256, stall_timeout_s=2)
        running = asyncio.ensure_future(client.replicas.run())
        await client.replicas.all_up()
        encoder.process.popen.send_signal(signal.SIGSTOP)
        try:
            async with asyncio.timeout(8):
                await anext(client.rows(image, range(256), time.monotonic() + 60, Timeline(0)))
        finally:
            encoder.process.popen.send_signal(signal.SIGCONT)
            running.cancel()

    with pytest.raises(ChiasmError, match=r"encoder at .* has not answered"):
        asyncio.run(fetch())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
def test_another_encoder_finishes_an_image(cluster, reference, number):
    messages = [cluster.new_picture(700, 500, max_dynamic_patch=35)]
    before = [encoder.info().tiles_encoded for encoder in cluster.encoders]

    def midway():
        infos = zip(cluster.encoders, before, strict=True)
        return [e for e, tiles in infos if e.info().tiles_encoded > tiles]

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(cluster.gateway.chat, messages)
        (victim,) = eventually(midway)
        victim.process.popen.send_signal(number)
        try:
            reference.check(messages, reply.result(), max_patches=35)
        finally:
            victim.kill()
    ((survivor, tiles),) = [p for p in zip(cluster.encoders, before, strict=True) if p[0] != victim]
    assert survivor.info().tiles_encoded > tiles


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["dies", "drains"])
def test_a_stream_survives_its_replica(cluster, number):
    messages = [cluster.new_picture()]
    options = {"max_tokens": 600, "temperature": 1, "seed": 5, "top_logprobs": 0}
    expected = tokens_of(cluster.gateway.chat(messages, **options))
    stream = cluster.gateway.chat(messages, stream=True, **options)
    victim = cluster.busy_llm()
    victim.process.popen.send_signal(number)
    assert [token for chunk in stream for token in tokens_of(chunk)] == expected
    assert victim.process.popen.wait(30) == (0 if number == signal.SIGTERM else -number)


def test_text_outlives_the_encoders_and_a_stream_ends_with_the_last_replica(started, reference):
    gateway = started.gateway
    gateway.wait_until(gateway.healthy)
    for encoder in started.encoders:
        encoder.kill()
    status, code, message = error_of(lambda: gateway.chat([started.new_picture()]))
    assert (status, code) == (503, "backend_unavailable") and "encoder" in message
    eventually(lambda: "No encoder" in gateway.http.get("/health").text)
    reference.check([user("Hi")], gateway.chat([user("Hi")]))

    stream = gateway.chat([user("Hi")], max_tokens=30_000, stream=True)
    for llm in started.llms:
        llm.kill()
    assert error_of(lambda: list(stream))[:2] == (None, "backend_unavailable")
    assert error_of(lambda: gateway.chat([user("Hi")]))[:2] == (503, "backend_unavailable")


IDENTITY = Identity("model", "config", "weights", "preprocessor", "tokenizer")


class EncoderOfInfoAlone(encoder_pb2_grpc.EncoderServiceServicer):
    def __init__(self, identity):
        self.identity = identity

    async def Info(self, request, context):
        return encoder_pb2.EncoderServiceInfoResponse(
            model=codec.identity_to_message(self.identity), kernel_fallbacks={"resize": "wrong"}
        )


@contextlib.asynccontextmanager
async def encoder_at(address, identity=IDENTITY):
    server = grpc.aio.server()
    encoder_pb2_grpc.add_EncoderServiceServicer_to_server(EncoderOfInfoAlone(identity), server)
    server.add_insecure_port(address)
    await server.start()
    try:
        yield
    finally:
        await server.stop(0)


@pytest.mark.parametrize("part", ["preprocessor", "tokenizer"])
def test_an_encoder_with_other_processor_files_is_refused(part):
    async def connect():
        address = f"127.0.0.1:{free_port()}"
        async with encoder_at(address, dataclasses.replace(IDENTITY, **{f"{part}_digest": "x"})):
            await asyncio.wait_for(EncoderClient(address, IDENTITY, 256).replicas.run(), 30)

    with pytest.raises(FatalError, match=f"different {part}"):
        asyncio.run(connect())


def test_an_encoder_that_is_not_batch_invariant_is_refused_by_a_service_that_is():
    async def connect():
        address = f"127.0.0.1:{free_port()}"
        async with encoder_at(address):
            client = EncoderClient(address, IDENTITY, 256, batch_invariant=True)
            await asyncio.wait_for(client.replicas.run(), 30)

    with pytest.raises(FatalError, match="lacks --batch-invariant"):
        asyncio.run(connect())


def test_a_name_is_followed_as_its_addresses_change(monkeypatch):
    port, hosts = free_port(), ["127.0.0.2", "127.0.0.3"]
    answer = []

    def resolve(host, *_, **__):
        assert host == "encoders.test"
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (ip, port)) for ip in answer]

    async def follow():
        client = EncoderClient(f"encoders.test:{port}", IDENTITY, 256)
        replicas = client.replicas
        async with encoder_at(f"{hosts[0]}:{port}"), encoder_at(f"{hosts[1]}:{port}"):
            running = asyncio.ensure_future(replicas.run())
            for answer[:] in (hosts[:1], hosts, hosts[1:]):
                wanted = {f"{ip}:{port}" for ip in answer}
                async with asyncio.timeout(100):
                    while {replica.address for replica, _ in replicas.up()} != wanted:
                        await asyncio.sleep(0.05)
            assert replicas.choose(b"").address == f"{hosts[1]}:{port}"
            assert Fetcher(None, client).kernel_fallbacks() == {"encoder.resize": "wrong"}
            running.cancel()

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    asyncio.run(follow())
