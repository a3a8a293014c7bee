"""A replica on two nodes, each under its own `chiasm serve`."""

import asyncio
import contextlib
import re
import signal
import socket

import msgspec
import openai
import psutil
import pytest

from chiasm import __version__
from chiasm.core.errors import FatalError
from chiasm.models.checkpoint import Identity
from chiasm.options import NodeOptions
from chiasm_llm.nodes.protocol import Join, Peer, PeerLostError, Refusal, gloo_variables
from chiasm_llm.nodes.rendezvous import NodeRendezvous
from tests.support.pictures import picture, user
from tests.support.ports import free_port
from tests.support.reference import tokens_of
from tests.support.servers import (
    CPU_FLOAT32,
    Process,
    Server,
    error_of,
    eventually,
    failure_of,
    gone,
)

STALL_S = 4
LISTEN = "--listen=127.0.0.1:0"
QUESTION = [user(picture(0), "Hi")]
NODE_0_LOST = r"Node 0 \(rank 0\) was lost: it has been silent"
NODE_1_LOST = r"Node 1 \(rank 1\) at 127.0.0.1 was lost"


@pytest.fixture(scope="module")
def started(tiny):
    group = "--tp=2", "--nnodes=2", f"--dist-addr=127.0.0.1:{free_port()}"
    shared = *group, "--device=cpu", f"--stall-timeout={STALL_S}"
    # The second node's dtype must give way to the first's.
    with (
        Process("chiasm", "serve", tiny, *shared, "--node-rank=1", "--dtype=bfloat16") as second,
        Server(tiny, *shared, "--dtype=float32") as first,
    ):
        yield first, second


@pytest.fixture
def nodes(started):
    def answers():  # /health may not yet have noticed the last test's fault
        with contextlib.suppress(openai.InternalServerError):
            return started[0].healthy() and started[0].chat(QUESTION)

    started[0].wait_until(answers)
    return started


def test_two_nodes_answer_as_one_rank_does(nodes, server, reference):
    first, second = nodes
    assert second.titled("chiasm-rank-1") and len(second.family()) == 3
    assert first.titled("chiasm-rank-0") and not first.titled("chiasm-rank-1")
    options = {"max_tokens": 40, "temperature": 1, "seed": 3}
    assert tokens_of(first.chat(QUESTION, **options)) == tokens_of(server.chat(QUESTION, **options))
    reference.check(QUESTION, first.chat(QUESTION))


@pytest.mark.parametrize(
    "node, titles, number, told, logged",
    [
        (1, ["rank-1"], signal.SIGSTOP, "Rank 1 has been silent", "Rank 1 has been silent"),
        (1, ["llm"], signal.SIGKILL, NODE_1_LOST, NODE_1_LOST),
        (0, ["llm", "rank-0"], signal.SIGSTOP, "LLM service at unix:.* was lost", NODE_0_LOST),
    ],
    ids=["a remote rank freezes", "node 1 dies", "node 0 freezes"],
)
def test_every_node_ends_when_one_fails(nodes, node, titles, number, told, logged):
    """`told` is in the client's error, and `logged` in the other node's log."""
    first, second = nodes
    since = [len(each.log) for each in nodes]
    ranks = first.titled("chiasm-rank-0") + second.titled("chiasm-rank-1")
    assert len(ranks) == 2
    stream = first.chat(QUESTION, max_tokens=30_000, stream=True, timeout=STALL_S + 20)
    victims = [nodes[node].titled(f"chiasm-{title}")[0] for title in titles]
    for victim in victims:
        victim.send_signal(number)
    _, code, message = error_of(lambda: list(stream))
    assert code == "backend_unavailable" and re.search(told, message)
    eventually(lambda: re.search(logged, nodes[1 - node].log[since[1 - node] :]))
    for victim in victims:  # a node that comes back must not go on alone
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.resume()
    for each, start in zip(nodes, since, strict=True):
        eventually(lambda each=each, start=start: "Restarting" in each.log[start:])
    eventually(lambda: gone(ranks), 10)  # a killed process takes a moment to end


def test_a_node_that_is_told_to_stop_lets_the_requests_finish(nodes):
    first, second = nodes
    stream = first.chat(QUESTION, max_tokens=400, stream=True)
    second.popen.terminate()
    eventually(lambda: "Node 1 (rank 1) at 127.0.0.1 is shutting down" in first.log)
    assert error_of(lambda: first.chat([user("Hi")]))[:2] == (503, "backend_unavailable")
    assert sum(len(tokens_of(chunk)) for chunk in stream) == 400
    assert second.popen.wait(30) == 0
    eventually(lambda: "has shut down" in first.log)


@pytest.mark.parametrize(
    "node, complaint",
    [(0, "Node 1 (rank 1) did not join"), (1, "Node 0 cannot be reached")],
)
def test_a_node_alone_gives_up(tiny, node, complaint):
    group = "--tp=2", "--nnodes=2", f"--dist-addr=127.0.0.1:{free_port()}", "--join-timeout=1"
    log = failure_of("chiasm_llm", tiny, *CPU_FLOAT32, *group, f"--node-rank={node}", LISTEN)
    assert complaint in log and "--join-timeout" in log


@pytest.mark.parametrize(
    "options, complaint",
    [
        (NodeOptions(2, 2, "a:1"), "must be below --nnodes"),
        (NodeOptions(3, 0, "a:1"), "multiple of --nnodes"),
        (NodeOptions(2, 0), "go together"),
        (NodeOptions(1, 0, "a:1"), "go together"),
        (NodeOptions(2, 0, "a"), "is not HOST:PORT"),
    ],
)
def test_options_that_describe_no_group_are_refused(options, complaint):
    with pytest.raises(FatalError, match=complaint):
        options.own_ranks(4)


def test_node_0_turns_away_what_does_not_match_and_waits_on():
    own, port = Join(__version__, Identity("m", "config", "weights"), 3, 3, 0), free_port()

    async def connect():
        while True:
            with contextlib.suppress(ConnectionError):
                return await asyncio.open_connection("127.0.0.1", port)
            await asyncio.sleep(0.02)

    async def join(**changes):
        peer = Peer(*await connect(), 30)
        peer.send(msgspec.structs.replace(own, **changes))
        return peer

    async def scene():
        options = NodeOptions(3, 0, f"127.0.0.1:{port}", 60)
        rendezvous = asyncio.ensure_future(NodeRendezvous(own, options, 30).wait())
        reader, writer = await connect()
        writer.write(b"GET / HTTP/1.1\r\n\r\n")
        async with asyncio.timeout(5):  # it hangs up on what is not a node
            await reader.read()
        first = await join(node_rank=1)
        for changes, reason in [
            ({"node_rank": 2, "version": "0.0.1"}, "runs Chiasm 0.0.1"),
            ({"node_rank": 2, "tp": 6}, "has --tp 6"),
            ({"node_rank": 2, "identity": Identity("m", "config", "tuned")}, "different weights"),
            ({"node_rank": 1}, "the same --node-rank"),
        ]:
            refused = await join(**changes)
            assert reason in (await refused.receive()).reason
            with pytest.raises(PeerLostError):
                await refused.receive()
        first.close()  # as a restart does, after which its number is free again
        await asyncio.sleep(0.2)
        peers = [await join(node_rank=2)]
        await asyncio.sleep(0.2)
        assert not rendezvous.done()
        peers.append(await join(node_rank=1))
        joined = await rendezvous
        for node, peer in zip((2, 1), peers, strict=True):
            joined[node].send(Refusal(f"to {node}"))
            assert await peer.receive() == Refusal(f"to {node}")

    asyncio.run(scene())


def test_gloo_gets_the_interface_that_joins_the_nodes(monkeypatch):
    def having(*addresses):
        family = {True: socket.AF_INET6, False: socket.AF_INET}
        return [type("Entry", (), {"address": a, "family": family[":" in a]}) for a in addresses]

    interfaces = {"lo": having("127.0.0.1"), "eth0": having("10.0.0.2"), "ib0": having("fd00::2")}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    for host, name in [("10.0.0.2", "eth0"), ("fd00::2", "ib0"), ("127.0.1.1", "lo")]:
        assert gloo_variables(host) == {"GLOO_SOCKET_IFNAME": name}
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "chosen")
    assert gloo_variables("10.0.0.2") == {"GLOO_SOCKET_IFNAME": "chosen"}
