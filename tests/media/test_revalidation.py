import asyncio
import hashlib

import pytest

from tests.media.samples import BLUE, RED, solid

FIRST, SECOND = solid(RED), solid(BLUE)
MONDAY, TUESDAY, FRIDAY = (f"{day} Jan 2024 00:00:00 GMT" for day in ("Mon, 01", "Tue, 02", "Fri, 05"))


async def have_all(content_hash):
    return True


async def have_none(content_hash):
    return False


def publish(origin, body, **headers):
    def handler(exchange):
        pairs = (("If-None-Match", "etag"), ("If-Modified-Since", "last_modified"))
        unchanged = any(name in headers and exchange.headers[asked] == headers[name] for asked, name in pairs)
        exchange.answer(status=304) if unchanged else exchange.answer(body, **headers)

    return origin.route("/a.png", handler)


@pytest.mark.parametrize(
    ("name", "old", "new"), [("etag", 'W/"1"', 'W/"2"'), ("last_modified", MONDAY, TUESDAY)]
)
@pytest.mark.parametrize("redirected", [False, True])
async def test_row_13_a_repeat_costs_no_download_and_a_change_is_noticed(
    origin, fetcher, name, old, new, redirected
):
    url = publish(origin, FIRST, **{name: old})
    if redirected:
        url = origin.serve("/latest", status=302, location=url)
    first = await fetcher.fetch(url, have_all)
    for _ in range(2):
        again = await fetcher.fetch(url, have_all)
        assert (again.content_hash, again.data) == (first.content_hash, None)
    publish(origin, SECOND, **{name: new})
    changed = await fetcher.fetch(url, have_all)
    assert (changed.content_hash, changed.data) == (hashlib.sha256(SECOND).hexdigest(), SECOND)
    assert [status for status in origin.statuses if status != 302] == [200, 304, 304, 200]


@pytest.mark.parametrize(
    ("headers", "statuses"),
    [
        ({"cache_control": "public, max-age=3600"}, [200]),
        ({"date": MONDAY, "expires": FRIDAY}, [200]),
        ({"cache_control": "max-age=3600", "age": "3600", "etag": "1"}, [200, 304]),
        ({"cache_control": "max-age=3600, s-maxage=0", "etag": "1"}, [200, 304]),
        ({"cache_control": "max-age=3600, No-Cache", "etag": "1"}, [200, 304]),
        ({"cache_control": "max-age=0", "date": MONDAY, "expires": FRIDAY}, [200, 200]),
        ({"cache_control": "max-age=3600, no-store", "etag": "1"}, [200, 200]),
        ({"cache_control": "max-age=3600", "vary": "*"}, [200, 200]),
        ({"cache_control": "max-age=soon", "expires": "0", "etag": "\xff"}, [200, 200]),
        ({"date": MONDAY, "last_modified": MONDAY}, [200, 200]),  # it may change again within that second
        ({}, [200, 200]),
    ],
)
async def test_a_repeat_asks_the_origin_as_its_headers_demand(origin, fetcher, headers, statuses):
    url = publish(origin, FIRST, **headers)
    await fetcher.fetch(url, have_all)
    again = await fetcher.fetch(url, have_all)
    assert origin.statuses == statuses
    assert again.data == (FIRST if statuses == [200, 200] else None)


@pytest.mark.parametrize("have", [have_none, None])
async def test_a_caller_that_needs_the_bytes_gets_them_however_fresh_the_url(origin, fetcher, have):
    url = publish(origin, FIRST, etag="1", cache_control="max-age=3600")
    assert [(await fetcher.fetch(url, have)).data for _ in range(2)] == [FIRST, FIRST]


async def test_row_13_urls_that_differ_in_case_query_or_credentials_share_nothing(origin, fetcher):
    lower = origin.serve("/a.png", FIRST, cache_control="max-age=3600")
    upper = origin.serve("/A.png", SECOND, cache_control="max-age=3600")
    urls = [lower, upper, lower + "?v=2", lower.replace("//", "//me:pass@")]
    assert [(await fetcher.fetch(url, have_all)).data for url in urls] == [FIRST, SECOND, FIRST, FIRST]


async def test_the_least_recently_used_url_is_forgotten(origin, make_fetcher):
    fetcher, url = make_fetcher(url_cache_entries=2), publish(origin, FIRST, cache_control="max-age=3600")
    for query in "abacab":
        await fetcher.fetch(f"{url}?{query}", have_all)
    assert "".join(seen.path[-1] for seen in origin.seen) == "abcb"


@pytest.mark.parametrize(
    ("headers", "statuses"),
    [({"cache_control": "max-age=60"}, [200]), ({"etag": '"1"'}, [200, 304, 304]), ({}, [200] * 3)],
)
async def test_requests_that_come_at_once_share_a_download_if_the_origin_allows(
    origin, fetcher, headers, statuses
):
    await fetcher.fetch(origin.serve("/loads-the-transport", SECOND))
    url = publish(origin, FIRST, **headers)
    fetched = await asyncio.gather(*(fetcher.fetch(url, have_none) for _ in range(3)))
    assert [file.data for file in fetched] == [FIRST] * 3
    assert origin.statuses[1:] == statuses


async def test_a_request_outlives_the_one_whose_download_it_waited_for(origin, fetcher):
    url = origin.stall("/a.png", FIRST)
    first = asyncio.create_task(fetcher.fetch(url))
    async with asyncio.timeout(30):
        while not origin.seen:
            await asyncio.sleep(0.01)
    second = asyncio.create_task(fetcher.fetch(url))
    await asyncio.sleep(0)
    first.cancel()
    origin.released.set()
    assert (await second).data == FIRST
