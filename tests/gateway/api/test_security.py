"""Keys, TLS, CORS and the limits on a request."""

import contextlib
import http.client
import socket
import ssl
import time
from functools import partial

import grpc
import httpx
import openai
import pytest
import trustme

from chiasm.core.errors import FatalError
from chiasm.core.limits import MAX_REQUEST_BYTES, MAX_TEXT_CHARACTERS
from chiasm.transport import http as transport
from chiasm.v1 import chat_pb2, chat_pb2_grpc, encoder_pb2, encoder_pb2_grpc, llm_pb2, llm_pb2_grpc
from tests.support.gateways import ask, gateway_beside, gateway_in_process, grpc_address, refusal
from tests.support.pictures import picture, user
from tests.support.ports import free_port
from tests.support.servers import CPU_FLOAT32, Gateway, Process

BODY = {"messages": [user("Hi")], "max_tokens": 1}
CALL = chat_pb2.ChatRequest(messages=[{"role": "user", "content": [{"text": "Hi"}]}], max_tokens=1)
ORIGIN = "https://app.test"


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module")
def files(authority, tmp_path_factory):
    folder, certificate = tmp_path_factory.mktemp("secrets"), authority.issue_cert("localhost")
    authority.cert_pem.write_to_path(folder / "ca")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert")
    certificate.private_key_pem.write_to_path(folder / "key")
    (folder / "keys").write_bytes(b"\xef\xbb\xbffrom-file\r\n\r\n# a comment\r\n second-line \r\n")
    return folder


@pytest.fixture(scope="module")
def locked(server, tiny, files):
    options = [f"--tls-cert={files}/cert", f"--tls-key={files}/key", f"--allow-origins={ORIGIN}"]
    keys = {"CHIASM_API_KEYS": "from-env, second-item"}
    with gateway_beside(
        server, tiny, *options, f"--api-keys-file={files}/keys", env=keys
    ) as gateway:
        trust = ssl.create_default_context(cafile=files / "ca")
        url = f"https://localhost:{gateway.port}"
        gateway.https = httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=300)
        yield gateway


def secure_channel(address, authority, certificate=None):
    own = [certificate.private_key_pem, certificate.cert_chain_pems[0]] if certificate else []
    credentials = grpc.ssl_channel_credentials(*(pem.bytes() for pem in [authority.cert_pem, *own]))
    options = [("grpc.ssl_target_name_override", "localhost"), ("grpc.enable_http_proxy", 0)]
    return grpc.secure_channel(address, credentials, options)


def status_of(call):
    try:
        call()
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


@pytest.mark.parametrize(
    "authorization, accepted",
    [
        ("Bearer from-env", True),
        ("Bearer second-item", True),
        ("bearer from-file", True),
        ("Bearer second-line", True),
        (None, False),
        ("Bearer", False),
        ("from-env", False),
        ("Bearer from-en", False),
        ("Bearer # a comment", False),
    ],
)
def test_keys_on_rest_and_grpc(locked, authority, authorization, accepted):
    headers = {"authorization": authorization} if authorization else {}
    response = locked.https.post("/v1/chat/completions", json=BODY, headers=headers)
    assert response.status_code == (200 if accepted else 401)
    assert accepted or response.json()["error"]["code"] == "invalid_api_key"
    stub = chat_pb2_grpc.ChatServiceStub(secure_channel(grpc_address(locked), authority))
    metadata = list(headers.items())
    statuses = {
        status_of(lambda: list(stub.Chat(CALL, 60, metadata))),
        status_of(lambda: stub.Info(chat_pb2.ChatServiceInfoRequest(), 60, metadata)),
    }
    assert statuses == {"OK" if accepted else "UNAUTHENTICATED"}
    assert "from-" not in locked.log


def test_only_probes_and_pages_need_no_key(locked):
    for path in ("/health", "/readyz", "/livez", "/", "/docs", "/openapi.json"):
        assert locked.https.get(path).status_code == 200
    for path in ("/v1/models", "/v1/models/", "/%76%31/models", "/health/%2e%2e/v1/models"):
        assert locked.https.get(path).status_code == 401
    assert locked.https.post("/v1/completions", json={"prompt": "a"}).status_code == 401


def test_tls_leaves_no_plain_door(locked):
    with pytest.raises(openai.APIConnectionError):
        locked.client.models.list()
    stub = chat_pb2_grpc.ChatServiceStub(grpc.insecure_channel(grpc_address(locked)))
    assert status_of(lambda: list(stub.Chat(CALL, 60))) == "UNAVAILABLE"


def test_cors_is_off_unless_asked_for(server, locked):
    def allowed(client, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        headers["access-control-request-headers"] = "authorization"
        replies = [client.request(m, "/v1/models", headers=headers) for m in ("OPTIONS", "GET")]
        return [reply.headers.get("access-control-allow-origin") for reply in replies]

    assert allowed(locked.https, ORIGIN) == [ORIGIN] * 2
    assert allowed(locked.https, "https://other.test") == allowed(server.http, ORIGIN) == [None] * 2
    unasked = {"origin": ORIGIN, "content-type": "text/plain"}
    assert server.http.post("/v1/chat/completions", json=BODY, headers=unasked).status_code == 400


@pytest.mark.parametrize(
    "options, message",
    [
        ({"api_keys": ","}, "holds no API key"),
        ({"api_keys_file": "@/absent"}, "Cannot read"),
        ({"tls_cert": "@/cert"}, "go together"),
        ({"tls_cert": "@/ca", "tls_key": "@/key"}, "Cannot use the certificate"),
        ({"mm_processor_kwargs": "max_pixels=1"}, "not valid JSON"),
        ({"mm_processor_kwargs": '{"max_num": 0}'}, "mm_processor_kwargs.max_num"),
        ({"limit_mm_per_prompt": '{"image": "2"}'}, "takes a count"),
    ],
)
def test_a_slip_in_the_options_stops_the_start(tiny, files, options, message):
    options = {name: value.replace("@", str(files)) for name, value in options.items()}
    with pytest.raises(FatalError, match=message), gateway_in_process(tiny, "unix:none", **options):
        pass


def test_mutual_tls_between_the_services(server, tiny, files, authority):
    mutual = [f"--mtls-{name}={files / name}" for name in ("ca", "cert", "key")]
    encoder, llm = free_port(), free_port()
    options = [tiny, *mutual, *CPU_FLOAT32]
    with (
        Process("chiasm_encoder", *options, f"--listen=127.0.0.1:{encoder}"),
        Process(
            "chiasm_llm", *options, f"--listen=127.0.0.1:{llm}", f"--encoder=localhost:{encoder}"
        ),
        Gateway("chiasm_gateway", tiny, *mutual, f"--llm=localhost:{llm}") as gateway,
    ):
        gateway.wait_until(gateway.healthy)
        question = [user(picture(0), "Hi")]
        assert (
            ask(gateway, question).choices[0].token_ids
            == ask(server, question).choices[0].token_ids
        )
        services = [
            (llm, llm_pb2_grpc.LlmServiceStub, llm_pb2.LlmServiceInfoRequest()),
            (encoder, encoder_pb2_grpc.EncoderServiceStub, encoder_pb2.EncoderServiceInfoRequest()),
        ]
        for port, stub, request in services:
            address = f"127.0.0.1:{port}"
            channels = [
                secure_channel(address, authority, authority.issue_cert("client")),
                secure_channel(address, authority, trustme.CA().issue_cert("client")),
                secure_channel(address, authority),
                grpc.insecure_channel(address),
            ]
            statuses = [status_of(partial(stub(channel).Info, request, 60)) for channel in channels]
            assert statuses == ["OK"] + 3 * ["UNAVAILABLE"]


def raw_reply(server, head, parts=()):
    """Sends what the server will take, and never the end of the request."""
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        with contextlib.suppress(ConnectionError):
            connection.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\n" + head)
            for part in parts:
                connection.sendall(part)
        try:
            return connection.recv(4096)
        except ConnectionResetError:
            return b""


def test_a_body_is_refused_while_it_is_read(server):
    declared = b"content-length: %d\r\n\r\n" % (MAX_REQUEST_BYTES + 1)
    assert raw_reply(server, declared).startswith(b"HTTP/1.1 413")
    chunks = [b"100000\r\n" + bytes(1 << 20) + b"\r\n"] * (1 + (MAX_REQUEST_BYTES >> 20))
    assert raw_reply(server, b"transfer-encoding: chunked\r\n\r\n", chunks).startswith(
        b"HTTP/1.1 413"
    )


def test_headers_cannot_go_on_for_ever(server):
    assert raw_reply(server, b"x: ", [b"a" * 50_000] * 20)[:12] in (b"HTTP/1.1 400", b"")


def test_too_much_text_or_too_many_values(server):
    assert refusal(server, [user("a" * (MAX_TEXT_CHARACTERS + 1))])[:2] == (
        413,
        "request_too_large",
    )
    response = server.http.post("/v1/completions", content=b"[" + b"[]," * 3_000_000 + b"1]")
    assert response.status_code == 413


def test_an_idle_connection_outlasts_the_time_that_headers_may_take(scripted, monkeypatch):
    assert transport._KEEP_ALIVE_S > 10 * transport._HEAD_TIMEOUT_S == 600
    monkeypatch.setattr(transport, "_HEAD_TIMEOUT_S", 1)
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", scripted.port)) as idle:
        idle.request("GET", "/livez")
        idle.getresponse().read()
        with socket.create_connection(("127.0.0.1", scripted.port), 30) as unfinished:
            unfinished.sendall(b"GET /livez HTTP/1.1\r\n")
            assert unfinished.recv(1) == b""
        time.sleep(5)  # past uvicorn's own default, too
        idle.request("GET", "/livez")
        assert idle.getresponse().status == 200
