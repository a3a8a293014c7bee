"""With mutual TLS, only nodes that the authority vouches for form a group."""

import asyncio

import msgspec
import pytest
import trustme

from chiasm.core.errors import FatalError
from chiasm.models.checkpoint import Identity
from chiasm.options import CommonOptions, ComputeOptions, LlmOptions, NodeOptions
from chiasm_llm.messages import RankConfig
from chiasm_llm.nodes import follower
from chiasm_llm.nodes.protocol import Join, Welcome
from chiasm_llm.nodes.rendezvous import NodeRendezvous
from chiasm_llm.nodes.tls import node_context
from tests.support.ports import free_port


def test_only_a_node_of_the_same_authority_joins(tmp_path):
    ours, theirs, address = trustme.CA(), trustme.CA(), f"127.0.0.1:{free_port()}"
    own, welcome = (
        Join("1", Identity("m", "config"), 2, 2, 0),
        Welcome(ComputeOptions(), LlmOptions(), 1),
    )

    def options(name, signer, trusted):
        cert, ca = tmp_path / f"{name}.pem", tmp_path / f"{name}-ca.pem"
        signer.issue_cert("llm.test").private_key_and_cert_chain_pem.write_to_path(cert)
        trusted.cert_pem.write_to_path(ca)
        return CommonOptions(mtls_cert=str(cert), mtls_key=str(cert), mtls_ca=str(ca))

    def join(common, timeout_s):
        nodes = NodeOptions(2, 1, address, timeout_s)
        config = RankConfig("m", "", common, ComputeOptions(), LlmOptions(), nodes)
        return asyncio.ensure_future(
            follower._join(config, msgspec.structs.replace(own, node_rank=1))
        )

    async def scene():
        context = node_context(options("leader", ours, ours), server=True)
        rendezvous = NodeRendezvous(own, NodeOptions(2, 0, address, 60), 30, context)
        waiting = asyncio.ensure_future(rendezvous.wait())
        refused = [
            (join(CommonOptions(), 2), "--mtls-ca"),
            (join(options("stranger", theirs, ours), 2), "--mtls-ca"),
            (join(options("distrustful", ours, theirs), 2), "certificate verify failed"),
        ]
        for attempt, complaint in refused:
            with pytest.raises(FatalError, match=complaint):
                await attempt
        assert not waiting.done()
        joining = join(options("follower", ours, ours), 60)
        (await waiting)[1].send(welcome)
        assert (await joining)[1] == welcome

    asyncio.run(scene())
