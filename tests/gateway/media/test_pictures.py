"""Pictures as clients send them: inline, by URL and by path. Every URL is this test's own."""

import base64
import contextlib
import gzip
import http.server
import os
import socket
import ssl
import threading
import time
import zlib
from urllib.parse import quote

import pytest
import trustme
from PIL import ExifTags, Image

from tests.support.gateways import SHARED, ask, gateway_beside, refusal
from tests.support.pictures import file_of, image_part, picture, user

FILE = file_of(picture(40), "JPEG")
BASE64 = base64.b64encode(FILE).decode()


def inflating_past_the_limit():
    """Repeats one flushed block, which is far quicker than compressing it all."""
    deflater = zlib.compressobj(wbits=31)
    first, next_one = (
        deflater.compress(bytes(1 << 20)) + deflater.flush(zlib.Z_FULL_FLUSH) for _ in range(2)
    )
    return first + next_one * 200


ENCODED = {"/gzip": gzip.compress(FILE), "/gzip-large": inflating_past_the_limit()}


@pytest.fixture(autouse=True)
def ends_idle(server):
    yield
    server.wait_until_idle()


def by_url(*urls):
    return [user(*({"type": "image_url", "image_url": {"url": url}} for url in urls), "Hi")]


def answer(server, messages):
    return ask(server, messages, max_tokens=4).choices[0].token_ids


@pytest.fixture(scope="module")
def expected(server):
    return answer(server, [user(FILE, "Hi")])


def test_every_spelling_of_base64(server, expected):
    assert BASE64.endswith("=") and "+" in BASE64
    for url in [
        f"data:image/jpg;base64,{BASE64}",
        f"data:image/jpeg;charset=utf-8;base64,{BASE64}",
        f" DATA:;BASE64,{BASE64}\n",
        f"data:image/png;base64,{base64.encodebytes(FILE).decode()}",
        f"data:image/png;base64,{BASE64.rstrip('=')}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(FILE).decode()}",
        f"data:image/png;base64,{quote(BASE64)}",
        BASE64,
    ]:
        assert answer(server, by_url(url)) == expected, url[:40]


@pytest.mark.parametrize("format", ["PNG", "HEIF"])
def test_a_picture_is_turned_before_its_grid_is_chosen(server, format):
    upright, exif = picture(41, 60, 120), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = upright.transpose(Image.Transpose.ROTATE_90)
    data = file_of(
        stored, format, exif=exif.tobytes(), quality=-1, chroma=444, matrix_coefficients=0
    )
    reply = ask(server, [user(data, "Hi")], max_tokens=4)
    assert reply.usage.prompt_tokens_details.image_grids == [{"columns": 1, "rows": 2}]
    assert reply.choices[0].token_ids == answer(server, [user(upright, "Hi")])


@pytest.mark.parametrize("size", [(1, 1), (22, 3), (1093, 5), (5, 1093), (8000, 6000)], ids=str)
def test_odd_sizes(server, reference, size):
    data = file_of(Image.new("L", size, 99), "JPEG")
    reply = ask(server, [user(image_part(data, max_dynamic_patch=2))], max_tokens=1)
    tiles = reference.processor.image_processor.get_number_of_image_patches(
        size[1], size[0], {"crop_to_patches": True, "max_patches": 2}
    )
    assert reply.usage.prompt_tokens_details.image_tokens == 256 * tiles


def test_the_cache_tells_pictures_and_tile_limits_apart(server, reference):
    for seed, tiles in [(42, 2), (43, 2), (43, 1), (42, 2)]:
        messages = [user(image_part(picture(seed, 200, 100), max_dynamic_patch=tiles), "Hi")]
        reference.check(messages, server.chat(messages), max_patches=tiles)


def test_sample_files_of_each_kind_are_served(server):
    paths = [*SHARED.glob("images/pngsuite/bas[i]*16.png"), *SHARED.glob("images/exif/*_[57].jpg")]
    if not paths:
        pytest.skip("needs the sample pictures in ../shared/images")
    reply = ask(server, [user(*(path.read_bytes() for path in paths))], max_dynamic_patch=1)
    assert reply.usage.prompt_tokens_details.image_tokens == 256 * len(paths)


def test_no_payload_comes_back_or_is_logged(server):
    junk = base64.b64encode(b"secret" * 50).decode()
    for url in (junk, f"data:image/png,{junk}", f"data:;base64,{junk}@"):
        status, code, message = refusal(server, by_url(url))
        assert (status, code) == (400, "invalid_image")
        assert not any(leak in message + server.log for leak in ("secret", junk[:12]))


class Origin(http.server.BaseHTTPRequestHandler):
    """/to/URL redirects; the other paths behave as they are named."""

    def do_GET(self):
        self.server.seen.append((self.headers["host"], self.path))
        self.server.authorizations.append(self.headers["authorization"])
        moved = "/loop" if self.path == "/loop" else self.path.partition("/to/")[2]
        self.send_response(302 if moved else 404 if self.path == "/missing" else 200)
        self.send_header("location", moved)
        if self.path == "/short":
            self.send_header("content-length", len(FILE) + 1)
        if self.path.startswith("/gzip"):
            self.send_header("content-encoding", "gzip")
        self.end_headers()
        with contextlib.suppress(OSError):
            for _ in range(200 if self.path == "/endless" else 0):
                self.wfile.write(bytes(1 << 20))
            for _ in range(300 if self.path == "/slow" else 0):
                self.wfile.write(b".")
                time.sleep(0.1)
            self.wfile.write(ENCODED.get(self.path, FILE))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def origin_with(certificate=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Origin) as site:
        if certificate:
            certificate.configure_cert(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
            site.socket = context.wrap_socket(site.socket, server_side=True)
        site.seen, site.authorizations, site.port = [], [], site.server_port
        threading.Thread(target=site.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()


@pytest.fixture
def origin():
    with origin_with() as site:
        yield site


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pictures")


@pytest.fixture(scope="module")
def permissive(server, tiny, folder, authority):
    options = ("--allowed-image-hosts=localhost", f"--allowed-image-folders={folder}")
    with (
        authority.cert_pem.tempfile() as trusted,
        gateway_beside(
            server, tiny, *options, "--image-url-timeout=4", env={"SSL_CERT_FILE": trusted}
        ) as gateway,
    ):
        yield gateway


def reason(server, *urls):
    status, code, message = refusal(server, by_url(*urls))
    assert (status, code) == (400, "invalid_image")
    return message


def test_loopback_is_refused_by_default_without_a_connection(server, origin):
    for host in ("127.0.0.1", "localhost", "[::ffff:127.0.0.1]"):
        assert "private address" in reason(server, f"http://{host}:{origin.port}/a")
    assert origin.seen == []


def test_an_allowed_host_with_redirects(permissive, origin, expected):
    host = f"localhost:{origin.port}"
    assert answer(permissive, by_url(f"http://{host}/to//to//a b")) == expected
    assert origin.seen == [(host, "/to//to//a%20b"), (host, "/to//a%20b"), (host, "/a%20b")]


def test_a_file_that_is_stored_compressed(permissive, origin, expected):
    assert answer(permissive, by_url(f"http://localhost:{origin.port}/gzip")) == expected


def test_a_urls_password_goes_to_its_own_host_alone(permissive, origin):
    host = f"localhost:{origin.port}"
    answer(permissive, by_url(f"http://me:p%40ss@{host}/to/http://{host}/a"))
    assert origin.authorizations == ["Basic bWU6cEBzcw==", None]


def test_each_redirect_is_checked(permissive, origin, folder):
    start = f"http://localhost:{origin.port}/to/"
    assert "private address" in reason(permissive, f"{start}http://127.0.0.1:{origin.port}/inner")
    assert "malformed" in reason(permissive, f"{start}file://{folder}/a.jpg")
    assert len(origin.seen) == 2


@pytest.mark.parametrize(
    "path, why",
    [
        ("/missing", "HTTP 404"),
        ("/loop", "redirects more than 5 times"),
        ("/short", "download failed"),
        ("/slow", "over 4 s"),
        ("/endless", "too large"),
        ("/gzip-large", "too large"),
        ("/gzip-broken", "download failed"),
    ],
)
def test_a_download_that_goes_wrong(permissive, origin, path, why):
    message = reason(permissive, BASE64, f"http://localhost:{origin.port}{path}")
    assert message.startswith("Image 2: ") and why in message


def test_a_dead_url(permissive):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "download failed" in reason(permissive, f"http://localhost:{deaf.getsockname()[1]}/")


def test_https_checks_the_name_and_not_the_address(permissive, authority, expected):
    with origin_with(authority.issue_cert("localhost")) as site:
        assert answer(permissive, by_url(f"https://localhost:{site.port}/a")) == expected
    with origin_with(authority.issue_cert("127.0.0.1")) as site:
        assert "certificate" in reason(permissive, f"https://localhost:{site.port}/a")


def test_files_in_an_allowed_folder_and_nowhere_else(
    server, permissive, folder, expected, tmp_path
):
    inside, outside = folder / "猫 1.jpg", tmp_path / "outside.jpg"
    for path in (inside, outside):
        path.write_bytes(FILE)
    (folder / "link.jpg").symlink_to(outside)
    os.mkfifo(folder / "pipe")
    for url in (str(inside), inside.as_uri()):
        assert answer(permissive, by_url(url)) == expected
        assert "--allowed-image-folders" in reason(server, url)
    escapes = [
        outside,
        folder / "link.jpg",
        folder / os.path.relpath(outside, folder),
        f"{folder}2/a",
    ]
    for url in (*escapes, tmp_path / "absent.jpg", inside.name, f"{folder}/\0"):
        assert "--allowed-image-folders" in reason(permissive, str(url))
    assert "No such file" in reason(permissive, f"{folder}/absent.jpg")
    assert "not that of a file" in reason(permissive, f"{folder}/pipe")
