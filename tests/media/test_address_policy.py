"""The policy as a function. Nothing here resolves a name or opens a connection."""

import pytest

from intarsia.errors import ConfigError, ImageError
from intarsia.settings import load_settings
from intarsia_media.fetching.addresses import AddressPolicy
from intarsia_media.fetching.urls import parse_target, redact

NOT_PUBLIC = {
    "this host": ["0.0.0.0", "0.1.2.3", "127.0.0.1", "127.255.255.254", "::", "::1"],
    "private": [
        "10.0.0.1",
        "172.16.0.1",
        "172.31.255.255",
        "192.168.1.1",
        "100.64.0.1",
        "fc00::1",
        "fec0::1",
    ],
    "link-local": ["169.254.0.1", "fe80::1", "fe80::1%eth0"],
    "metadata": ["169.254.169.254", "100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254"],
    "multicast": ["224.0.0.1", "239.1.1.1", "255.255.255.255", "ff02::1", "ff0e::1"],
    "reserved": ["192.0.2.1", "198.18.0.1", "240.0.0.1", "2001:db8::1", "3fff::1"],
    "wrapped in IPv6": [
        "::ffff:127.0.0.1",
        "::ffff:a9fe:a9fe",
        "::10.0.0.1",
        "::ffff:0:10.0.0.1",
        "64:ff9b::10.0.0.1",
        "64:ff9b:1::8.8.8.8",
        "2002:7f00:1::",
        "2001:0:4136:e378:8000:63bf:80ff:fffe",
    ],
}


@pytest.mark.parametrize("kind", NOT_PUBLIC)
def test_what_is_not_public_is_refused_unless_everything_is_opened(kind):
    assert not [a for a in NOT_PUBLIC[kind] if AddressPolicy([]).permits("images.example", 80, a)]
    assert all(AddressPolicy(["*"]).permits("images.example", 80, a) for a in NOT_PUBLIC[kind])


@pytest.mark.parametrize(
    "address",
    ["8.8.8.8", "172.32.0.1", "100.128.0.1", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::8.8.8.8"],
)
def test_public_addresses_are_permitted(address):
    assert AddressPolicy([]).permits("images.example", 443, address)


@pytest.mark.parametrize(
    "host",
    [
        "127.1",
        "2130706433",
        "0x7f000001",
        "0177.0.0.1",
        "0x7F.0.1",
        "127.0.0.1.",
        "１２７。０。０。１",
        "a.example@127.0.0.1",
    ],
)
def test_every_spelling_of_an_address_is_judged_as_that_address(host):
    assert parse_target(f"http://{host}/a.png").host == "127.0.0.1"


@pytest.mark.parametrize(
    ("allowed", "host", "port", "address", "expected"),
    [
        ("minio", "minio", 9000, "10.0.0.5", True),
        ("MinIO.", "minio", 9000, "10.0.0.5", True),
        ("minio", "minio.example", 9000, "10.0.0.5", False),
        ("minio", "10.0.0.5", 9000, "10.0.0.5", False),
        ("minio:9000", "minio", 9000, "10.0.0.5", True),
        ("minio:9000", "minio", 6379, "10.0.0.5", False),
        ("bücher.example", "xn--bcher-kva.example", 80, "10.0.0.5", True),
        ("*.corp.example", "a.b.corp.example", 80, "10.0.0.5", True),
        ("*.corp.example", "notcorp.example", 80, "10.0.0.5", False),
        ("10.0.0.0/24", "any.example", 80, "10.0.0.5", True),
        ("10.0.0.0/24", "any.example", 80, "::ffff:10.0.0.5", True),
        ("10.0.0.0/24", "any.example", 80, "10.0.1.5", False),
        ("10.0.0.5:80", "any.example", 81, "10.0.0.5", False),
        ("fd00::/8", "any.example", 80, "fd00::5", True),
        ("::1", "::1", 80, "::1", True),
        ("[::1]:80", "::1", 80, "::1", True),
        ("[::1]:80", "::1", 81, "::1", False),
    ],
)
def test_allow_host_opens_only_what_it_names(allowed, host, port, address, expected):
    policy = AddressPolicy(load_settings(allow_host=allowed).allow_host)
    assert policy.permits(host, port, address) is expected


@pytest.mark.parametrize("entry", ["http://minio", "10.0.0.0/33", "minio/bucket", "a*b"])
def test_an_entry_that_could_never_match_is_refused_at_start(entry):
    with pytest.raises(ConfigError, match="--allow-host"):
        load_settings(allow_host=entry)


@pytest.mark.parametrize(
    "url", ["file:///a.png", "ftp://a.example/a.png", "/a.png", "a.png", "//a.example", ""]
)
def test_only_http_is_a_target(url):
    with pytest.raises(ImageError, match="must start with http"):
        parse_target(url)


@pytest.mark.parametrize(
    "host",
    [
        "",
        "a b",
        "a..example",
        "a.example:99999",
        "[::1",
        "[fe80::1%25eth0]",
        "999.1.1.1",
        "1..2",
        "%31.example",
    ],
)
def test_a_malformed_host_is_refused(host):
    with pytest.raises(ImageError, match="host"):
        parse_target(f"http://{host}/")


def test_a_non_ascii_host_is_sent_as_idna():
    assert parse_target("HTTPS://Bücher.example:443").url == "https://xn--bcher-kva.example/"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:secret@a.example:8443/b/c.png?sig=secret#secret", "https://a.example:8443/b/c.png"),
        ("https://a.example/c.png;jsessionid=secret", "https://a.example/c.png"),
        ("https://a.example/two\r\nlines\x1b", "https://a.example/twolines%1B"),
        ("https://me:sec/ret@a.example/", "an invalid URL"),
        ("ftp://me:secret@a.example/", "an invalid URL"),
        ("data:image/png;base64,secret", "a data URL"),
    ],
)
def test_redaction_leaves_no_secret(url, shown):
    assert redact(url) == shown
