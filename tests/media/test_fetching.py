"""Real HTTP, only ever to loopback servers that the test has started."""

import asyncio
import gzip
import hashlib
import ssl
import subprocess
import sys
import traceback
import tracemalloc
import zlib

import pytest
import trustme

from intarsia.errors import ImageError
from intarsia_media.fetching import fetcher as fetcher_module
from tests.media.origin import Origin
from tests.media.samples import RED, data_url, solid

FILE = solid(RED)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(fetcher_module, "_FIRST_RETRY_SECONDS", 0.001)


async def test_a_file_comes_with_its_hash_over_one_connection(origin, fetcher):
    url = origin.serve("/a.png", FILE)
    for source in (url, url, origin.serve("/moved", b"see other", 302, location=url), data_url(FILE)):
        fetched = await fetcher.fetch(source)
        assert (fetched.data, fetched.content_hash) == (FILE, hashlib.sha256(FILE).hexdigest())
    assert origin.connections == 1


async def test_row_09_the_user_agent_names_the_product_and_errors_give_the_status(origin, fetcher):
    def picky(exchange):
        agent = exchange.headers.get("User-Agent", "")
        exchange.answer(FILE, 200 if agent.startswith("Intarsia/") and "aiohttp" not in agent else 403)

    assert (await fetcher.fetch(origin.route("/a.png", picky))).data == FILE
    with pytest.raises(ImageError, match="HTTP 403 Forbidden"):
        await fetcher.fetch(origin.serve("/b.png", status=403))
    assert origin.statuses == [200, 403]


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
async def test_row_10_redirects_are_followed(origin, fetcher, status):
    origin.serve("/b.png", FILE)
    assert (await fetcher.fetch(origin.serve("/x/a", status=status, location="../b.png"))).data == FILE


async def test_row_10_redirects_are_bounded(origin, make_fetcher):
    with pytest.raises(ImageError, match=r"at least 4 times, and the limit is 3 \(--max-redirects\)"):
        await make_fetcher(max_redirects=3).fetch(origin.serve("/a", status=302, location="/a"))
    assert len(origin.seen) == 4


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_row_10_the_policy_applies_at_each_redirect(origin, other_origin, fetcher, host):
    other_origin.serve("/b.png", FILE)
    with pytest.raises(ImageError, match="--allow-host"):
        await fetcher.fetch(
            origin.serve("/a", status=302, location=f"http://{host}:{other_origin.port}/b.png")
        )
    assert (origin.connections, other_origin.connections) == (1, 0)


async def test_a_redirect_cannot_reach_a_local_file(origin, fetcher, tmp_path):
    (tmp_path / "a.png").write_bytes(FILE)
    with pytest.raises(ImageError, match="after a redirect, the URL must start with http"):
        await fetcher.fetch(origin.serve("/a", status=302, location=(tmp_path / "a.png").as_uri()))


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "localhost", "LOCALHOST", "127.1", "2130706433", "0x7f.0.0.01"]
)
async def test_a_refused_server_sees_no_connection_until_it_is_allowed(origin, make_fetcher, host):
    origin.serve("/a.png", FILE)
    url = f"http://{host}:{origin.port}/a.png"
    with pytest.raises(ImageError, match=r"not a public address.*--allow-host"):
        await make_fetcher(allow_host=[]).fetch(url)
    assert (await make_fetcher().fetch(url)).data == FILE
    assert origin.connections == 1


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("/a%2Fb%7e/../c?k=x%2Fy%3d%3D&t=1%3A2+3&e=&k=0", "/a%2Fb%7e/../c?k=x%2Fy%3d%3D&t=1%3A2+3&e=&k=0"),
        ("/猫 é.png?q=ü#part", "/%E7%8C%AB%20%C3%A9.png?q=%C3%BC"),
        ("/100%.png", "/100%25.png"),
    ],
)
async def test_signed_and_non_ascii_urls_arrive_as_meant(origin, fetcher, given, sent):
    origin.serve(sent.partition("?")[0], FILE)
    await fetcher.fetch(origin.base + given)
    location = (origin.base + given).encode().decode("latin-1")  # raw UTF-8 on the wire
    await fetcher.fetch(origin.serve("/moved", status=302, location=location))
    assert [seen.path for seen in origin.seen] == [sent, "/moved", sent]


async def test_credentials_stay_within_their_origin_and_cookies_are_not_kept(
    origin, other_origin, make_fetcher
):
    origin.serve("/a", status=302, location="/b")
    origin.serve("/b", status=302, location=other_origin.serve("/c", FILE), set_cookie="session=1")
    fetcher = make_fetcher(allow_host=["127.0.0.1"])
    await fetcher.fetch(f"http://me:p%40ss@localhost:{origin.port}/a")
    await fetcher.fetch(f"http://localhost:{origin.port}/b")
    assert [seen.headers["Authorization"] for seen in origin.seen] == ["Basic bWU6cEBzcw=="] * 2 + [None]
    assert not any(seen.headers["Authorization"] for seen in other_origin.seen)
    assert not any(seen.headers["Cookie"] for seen in origin.seen)


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
async def test_a_compressed_chunked_body_is_decoded(origin, fetcher, encoding, compress):
    def in_pieces(exchange):
        exchange.start(transfer_encoding="chunked", content_encoding=encoding, long_policy="x" * 20_000)
        body = compress(FILE)
        for piece in (body[:1], body[1:30], body[30:], b""):
            exchange.send_chunk(piece)

    assert (await fetcher.fetch(origin.route("/a.png", in_pieces))).data == FILE


async def test_a_declared_size_past_the_limit_is_refused_before_the_body(origin, make_fetcher):
    url = origin.route("/a", lambda exchange: exchange.start(content_length=2**20 + 1))
    with pytest.raises(ImageError, match=r"1,048,577 bytes, and the limit is 1,048,576 \(--max-image-mb\)"):
        await make_fetcher(max_image_mb=1).fetch(url)


async def test_an_endless_body_is_cut_off_at_the_limit(origin, make_fetcher):
    def endless(exchange):
        exchange.start(transfer_encoding="chunked")
        while True:
            exchange.send_chunk(bytes(65536))

    with pytest.raises(ImageError, match=r"at least .* the limit is 1,048,576"):
        await make_fetcher(max_image_mb=1).fetch(origin.route("/a", endless))


async def test_the_limit_counts_decompressed_bytes_and_does_not_spend_them(origin, make_fetcher):
    fetcher = make_fetcher(max_image_mb=1)
    assert len((await fetcher.fetch(origin.serve("/fits", bytes(2**20)))).data) == 2**20
    url = origin.serve("/a", gzip.compress(bytes(40 * 2**20)), content_encoding="gzip")
    tracemalloc.start()
    try:
        with pytest.raises(ImageError, match="--max-image-mb"):
            await fetcher.fetch(url)
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


async def test_row_12_the_deadline_covers_a_body_that_keeps_dripping(origin, make_fetcher):
    def drip(exchange):
        exchange.start(transfer_encoding="chunked")
        while not origin.released.wait(0.02):
            exchange.send_chunk(b"x")

    with pytest.raises(ImageError, match=r"longer than 0.3 s \(--fetch-timeout\)"):
        await make_fetcher(fetch_timeout=0.3).fetch(origin.route("/a", drip))


async def test_row_12_a_stalled_host_gets_few_connections_and_delays_no_other(
    origin, other_origin, make_fetcher
):
    fetcher = make_fetcher(allow_host=["127.0.0.1"], max_host_fetches=3, max_fetches=4)
    stalled = asyncio.gather(*(fetcher.fetch(origin.stall(f"/{n}", FILE)) for n in range(15)))
    async with asyncio.timeout(30):
        while len(origin.seen) < 3:
            await asyncio.sleep(0.01)
        assert (await fetcher.fetch(other_origin.serve("/a", FILE))).data == FILE
    assert origin.connections == 3
    origin.released.set()
    assert [fetched.data for fetched in await stalled] == [FILE] * 15


async def test_large_downloads_wait_for_memory_and_small_ones_do_not(origin, make_fetcher):
    fetcher, large = make_fetcher(fetch_memory_mb=4), bytes(3 * 2**20)

    def stall_at_the_end(exchange):
        exchange.start(content_length=len(large))
        exchange.wfile.write(large[:-1])
        origin.released.wait()
        exchange.wfile.write(large[-1:])

    first = asyncio.create_task(fetcher.fetch(origin.route("/first", stall_at_the_end)))
    async with asyncio.timeout(30):
        while not (fetcher._transport and fetcher._transport._budget.used):
            await asyncio.sleep(0.01)
        second = asyncio.create_task(fetcher.fetch(origin.serve("/second", large)))
        assert (await fetcher.fetch(origin.serve("/small", FILE))).data == FILE
        assert not (await asyncio.wait([second], timeout=0.2))[0]
        origin.released.set()
        assert (await first).data == (await second).data == large


def hang_up(exchange):
    exchange.close_connection = True


def cut_short(exchange):
    exchange.start(content_length=len(FILE))
    exchange.wfile.write(FILE[:20])
    hang_up(exchange)


def not_http(exchange):
    exchange.wfile.write(b"hello\r\n\r\n")
    hang_up(exchange)


FAULTS = {
    "503": lambda exchange: exchange.answer(status=503),
    "429": lambda exchange: exchange.answer(status=429, retry_after="0"),
    "dropped the connection": hang_up,
    "cut short": cut_short,
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_transient_fault_is_retried_a_bounded_number_of_times(origin, fetcher, fault):
    turns = iter([FAULTS[fault], FAULTS[fault], lambda exchange: exchange.answer(FILE)])
    assert (await fetcher.fetch(origin.route("/a", lambda exchange: next(turns)(exchange)))).data == FILE
    with pytest.raises(ImageError, match=rf"{fault}.*tried 3 times"):
        await fetcher.fetch(origin.route("/b", FAULTS[fault]))


async def test_a_wait_past_the_deadline_is_not_begun(origin, fetcher):
    with pytest.raises(ImageError, match="HTTP 429"):
        await fetcher.fetch(origin.serve("/a", status=429, retry_after="3600"))
    assert len(origin.seen) == 1


@pytest.mark.parametrize(
    "fault",
    [
        *FAULTS.values(),
        not_http,
        lambda exchange: exchange.answer(b"secret", 404),
        lambda exchange: exchange.answer(b"secret", content_encoding="gzip"),
        lambda exchange: exchange.answer(b"secret", content_encoding="br"),
        lambda exchange: exchange.answer(status=302),
        lambda exchange: exchange.answer(status=304),
        lambda exchange: exchange.answer(status=302, location="http://[secret"),
    ],
)
async def test_no_failure_reveals_credentials_or_the_query(origin, fetcher, fault, caplog):
    caplog.set_level("DEBUG")
    origin.route("/a", fault)
    url = f"http://me:secret@{origin.host}/a?token=secret"
    with pytest.raises(ImageError) as raised:
        await fetcher.fetch(url)
    assert "secret" not in "".join(traceback.format_exception(raised.value)) + caplog.text


async def test_a_proxy_carries_the_fetch_and_the_target_is_still_checked(origin, other_origin, make_fetcher):
    proxy, url = other_origin, f"http://localhost:{origin.port}/a.png"
    proxy.serve(url, FILE)
    proxy_url = f"http://me:pass@localhost:{proxy.port}"
    with pytest.raises(ImageError, match="--allow-host"):
        await make_fetcher(fetch_proxy=proxy_url, allow_host=[]).fetch(url)
    assert proxy.connections == 0
    assert (await make_fetcher(fetch_proxy=proxy_url, allow_host=["localhost"]).fetch(url)).data == FILE
    assert proxy.seen[0].headers["Proxy-Authorization"] == "Basic bWU6cGFzcw=="
    assert origin.connections == 0


async def test_https_needs_a_trusted_certificate(make_fetcher, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    program = """
import asyncio, sys
from intarsia.settings import Settings
from intarsia_media.fetching.fetcher import Fetcher
from intarsia_media.decoder import ImageDecoder

async def main():
    settings = Settings(allow_host=["127.0.0.1"])
    fetcher, _ = Fetcher(settings), ImageDecoder(settings)
    assert not {"aiohttp", "pillow_heif", "pypdfium2", "PIL.ImageCms"} & set(sys.modules), "imported early"
    sys.stdout.buffer.write((await fetcher.fetch(sys.argv[1])).data)
    await fetcher.close()

asyncio.run(main())
"""
    with Origin(tls=context) as origin:
        url = origin.serve("/a.png", FILE)
        with pytest.raises(ImageError, match="certificate is not trusted"):
            await make_fetcher(allow_host=[origin.host]).fetch(url)
        # aiohttp reads the trusted certificates when it is imported.
        trusting = {"SSL_CERT_FILE": str(tmp_path / "ca.pem")}
        assert (
            subprocess.check_output([sys.executable, "-c", program, url], env=trusting, timeout=120) == FILE
        )
