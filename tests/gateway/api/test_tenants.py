"""Keys as tenants: their file, their limits, their caches and their records."""

import logging
from types import SimpleNamespace

import grpc
import pytest

from chiasm.core.errors import ChiasmError, FatalError
from chiasm.options import GatewayOptions
from chiasm.v1.chat_pb2 import ChatRequest
from chiasm_gateway.api import auth
from chiasm_gateway.generation.request import Tenant
from tests.support.gateways import chat_stub, gateway_in_process
from tests.support.pictures import picture, user, words
from tests.support.scripted_llm import scripted_gateway
from tests.support.servers import eventually

KEYS = """\
# Two keys of one tenant.
secret-a1 name=alice weight=2.5
secret-a2\tname=alice
secret-b name=bob max_requests=1
secret-c name=carol tokens_per_minute=60
secret-d, secret-e=
"""


def keys_in(tmp_path, text):
    (tmp_path / "keys").write_text(text)
    return GatewayOptions(api_keys_file=str(tmp_path / "keys")).read_api_keys()


@pytest.fixture(scope="module")
def shared(tiny, tmp_path_factory):
    (file := tmp_path_factory.mktemp("keys") / "keys").write_text(KEYS)
    with scripted_gateway(tiny, api_keys_file=str(file)) as gateway:
        yield gateway


def request(gateway, key, **fields):
    body, headers = {"messages": [user("Hi")], **fields}, {"authorization": f"Bearer secret-{key}"}
    return gateway.http.build_request("POST", "/v1/chat/completions", json=body, headers=headers)


def post(gateway, key, **fields):
    return gateway.http.send(request(gateway, key, **fields))


def test_the_file(tmp_path):
    keys = keys_in(tmp_path, KEYS)
    assert [(key.name, key.weight) for key in keys[:2]] == [("alice", 2.5)] * 2
    assert [(key.secret, key.name) for key in keys[4:]] == [
        ("secret-d", "key-5"),
        ("secret-e=", "key-6"),
    ]
    assert "secret" not in repr(keys)


@pytest.mark.parametrize(
    "text, message",
    [
        ("a\n# b\nsecret secret", "line 3 has a space, or an unknown setting"),
        ("secret, name=a", "a setting where a key should be"),
        ("secret weight=0", "weight in .* must be"),
        ("secret max_requests=-1", "max_requests in .* must be"),
        ("secret name=key-1", "name in .* must be"),
        ("a name=x weight=2\nb name=x weight=3", "tenant x have different settings"),
        ("secret name=x\nsecret name=y", "listed twice"),
    ],
)
def test_a_slip_in_the_file_is_named_without_the_key(tmp_path, text, message):
    with pytest.raises(FatalError, match=message) as caught:
        keys_in(tmp_path, text)
    assert "secret" not in str(caught.value)


def test_what_reaches_the_scheduler(shared):
    def submit(key, **fields):
        post(shared, key, **fields).raise_for_status()
        return shared.llm.submits[-1]

    first = submit("a1", priority=-3)
    assert (first.tenant, first.tenant_weight, first.priority) == ("alice", 2.5, -3)
    assert submit("a2").cache_salt == first.cache_salt
    others = [submit("b"), submit("d"), submit("e="), submit("a1", cache_salt="x")]
    others += [submit("b", cache_salt="x"), submit("b", cache_salt=first.cache_salt)]
    assert len({found.cache_salt for found in [first, *others]}) == 7


def test_requests_in_flight(shared):
    shared.llm.say("A long answer")
    shared.llm.hold = 2
    running = shared.http.send(request(shared, "b", stream=True), stream=True)
    shared.llm.hold = None
    refused = post(shared, "b")
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert "bob is at its limit of 1 requests" in refused.text
    call = ChatRequest(messages=[{"role": "user", "content": [{"text": "Hi"}]}])
    with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
        list(chat_stub(shared).Chat(call, metadata=[("authorization", "Bearer secret-b")]))
    assert post(shared, "a1").status_code == 200
    running.close()
    eventually(lambda: post(shared, "b").status_code == 200)


def test_prompts_and_answers_spend_tokens(shared):
    shared.llm.say(words(0, 2000))
    spent = post(shared, "c", messages=[user(words(1, 1000))]).json()["usage"]["total_tokens"]
    refused = post(shared, "c")
    assert refused.status_code == 429
    assert spent - 60 - 100 < int(refused.headers["retry-after"]) <= spent - 60 + 1


def test_tokens_come_back_steadily_up_to_a_minutes_worth(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(auth, "time", clock)
    quota = auth.Quota(Tenant(), tokens_per_minute=600)
    clock.now += 1000
    quota.spend(700)
    with pytest.raises(ChiasmError) as caught:
        quota.check_tokens()
    assert caught.value.retry_after_s == 11
    clock.now += 11
    quota.check_tokens()


def test_records_have_the_name_and_never_the_key(shared, caplog):
    shared.llm.say("Hi")
    with caplog.at_level(logging.INFO, "chiasm"):
        post(shared, "a2")
        (facts,) = eventually(lambda: [r.facts for r in caplog.records if hasattr(r, "facts")])
    assert facts["tenant"] == "alice"
    metrics = shared.http.get("/metrics").text
    assert 'tenant_requests_total{code="ok",tenant="alice"} 0.0' not in metrics
    assert 'tenant_tokens_total{kind="prompt",tenant="alice"}' in metrics
    assert "secret" not in metrics + caplog.text + str(facts)


@pytest.mark.parametrize("share", [False, True])
def test_one_tenant_cannot_tell_what_another_sent(server, tiny, share):
    messages = [user(picture(70 + share), "Hi")]
    options = {"api_keys": "secret-a,secret-b", "share_cache_between_tenants": share}
    with gateway_in_process(tiny, server.address("llm"), **options) as gateway:

        def hits(key, **fields):
            usage = post(gateway, key, messages=messages, max_tokens=1, **fields).json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"] > 256

        found = [hits("a"), hits("a"), hits("b"), hits("a", cache_salt="x")]
    assert found == [False, True, share, False]
