"""The shared client: addresses, keys, and a clear error for each way that a request can fail."""

import asyncio

import pytest

from sgl_eagle.client.http import Client, RequestError, for_each, retrying, server_root
from sgl_eagle.common.errors import UsageError
from support.sockets import answering, http, refusing


def get(url, **options):
    async def run():
        async with Client(url, **options) as client:
            return await client.get("/route")

    return asyncio.run(run())


def stream(url):
    async def run():
        async with Client(url) as client:
            return [event async for event in client.stream("/route", {})]

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("written", "root"),
    [
        ("localhost:8000", "http://localhost:8000"),
        ("http://127.0.0.1:8000/", "http://127.0.0.1:8000"),
        ("http://[::1]:8000/v1/", "http://[::1]:8000"),
        ("https://localhost/team/v1/chat/completions", "https://localhost/team"),
    ],
)
def test_an_address_is_read_as_people_write_it(written, root):
    assert server_root(written) == root


@pytest.mark.parametrize(
    "url", ["", "ftp://localhost", "localhost:port", "localhost:0", "http://["]
)
def test_a_bad_address_is_wrong_usage(url):
    with pytest.raises(UsageError, match="not a server's address"):
        server_root(url)


def test_a_password_in_the_address_is_refused_unseen():
    with pytest.raises(UsageError, match="--api-key") as raised:
        server_root("http://me:hunter2@localhost")
    assert "hunter2" not in str(raised.value)


def test_a_key_that_cannot_be_a_header_is_refused():
    with pytest.raises(UsageError, match="line break"):
        Client("http://localhost", "key\n")


def test_a_refused_connection_has_no_status():
    with refusing() as url, pytest.raises(RequestError, match="Cannot connect") as raised:
        get(url)
    assert raised.value.status is None


@pytest.mark.parametrize(
    ("data", "message", "status"),
    [
        (http("<p>\n  Down\n</p>", "502 Bad Gateway"), "answered 502: <p> Down </p>", 502),
        (http("", "503 Service Unavailable"), "answered 503: Service Unavailable", 503),
        (http("<html>"), "other than JSON: '<html>'", 200),
        (b"SSH-2.0-OpenSSH\r\n\r\n", "failed", None),
    ],
)
def test_a_bad_answer_is_named_in_one_line(data, message, status):
    with answering(data) as url, pytest.raises(RequestError, match=message) as raised:
        get(url)
    assert raised.value.status == status
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("data", [b"", http("{}")[:-1]], ids=["silent", "stalled"])
def test_the_timeout_bounds_the_whole_request(data):
    with answering(data) as url, pytest.raises(RequestError, match=r"no whole answer in 0\.1 s"):
        get(url, timeout=0.1)


def test_a_stream_skips_comments_and_ends_at_done():
    body = ': ping\n\ndata: {"a": 1}\r\n\r\nevent: ids\ndata:{"b": 2}\n\ndata: [DONE]\n\n'
    with answering(http(body)) as url:
        assert stream(url) == [{"a": 1}, {"b": 2}]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('data: {"a": 1}\n\n', r"ended without \[DONE\]"),
        ('data: {"error": {"message": "no memory"}}\n\n', "streamed an error.*no memory"),
        ("data: <html>\n\n", "other than JSON"),
        ("x" * (1 << 24), "failed"),
    ],
    ids=["cut off", "error", "html", "endless line"],
)
def test_a_broken_stream_raises(body, message):
    with answering(http(body)) as url, pytest.raises(RequestError, match=message):
        stream(url)


def test_for_each_stops_at_the_first_failure():
    started = []

    async def work(item):
        started.append(item)
        if item == 1:
            raise RequestError("broken")
        await asyncio.Event().wait()

    with pytest.raises(RequestError, match="broken"):
        asyncio.run(for_each(range(10), work, 2))
    assert started == [0, 1]


@pytest.mark.parametrize(
    ("answer", "waits"),
    [
        (http("", "503 Busy"), [1, 2, 4, 8, 16, 32, 60, 60]),
        (http("", "429 Slow down\r\nRetry-After: 10"), [10, 10, 10, 10, 16, 32, 60, 60]),
        (http("", "400 Bad"), []),
    ],
)
def test_retries_back_off(monkeypatch, answer, waits):
    slept, heard = [], []

    async def sleep(seconds):
        slept.append(seconds)

    async def ask(url):
        async with Client(url) as session:
            await retrying(lambda: session.get("/"), 8, lambda _: None)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    with answering(answer, heard) as url, pytest.raises(RequestError):
        asyncio.run(ask(url))
    assert len(heard) == len(waits) + 1
    assert all(1 <= real / wait <= 1.25 for real, wait in zip(slept, waits, strict=True))
