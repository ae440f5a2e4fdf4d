import asyncio
import ssl
import subprocess
from contextlib import asynccontextmanager
from datetime import timedelta

import pytest

from app.core.errors import Invalid
from app.core.outbound.http import MAX_ANSWER_BYTES, Http, HttpError
from app.local.ports import free_port
from tests.support.fleet import eventually


@asynccontextmanager
async def server(respond, **options):
    """Yields its port, and the list of requests that it has read."""
    requests = []

    async def handle(reader, writer):
        try:
            while request := await reader.readuntil(b"\r\n\r\n"):
                requests.append(request)
                if await respond(writer, len(requests)) == "close":
                    break
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writer.close()

    listening = await asyncio.start_server(handle, "127.0.0.1", 0, **options)
    yield listening.sockets[0].getsockname()[1], requests
    listening.close()


def answering(head):
    async def respond(writer, n):
        writer.write(b"HTTP/1.1 " + head + b"\r\ncontent-length: 0\r\n\r\n")

    return respond


def client(seconds=10):
    return Http(timedelta(seconds=seconds))


async def test_a_redirect_is_not_followed():
    async with server(answering(b"307 Moved\r\nlocation: /elsewhere")) as (port, requests):
        answer = await client().request("POST", f"http://127.0.0.1:{port}/")

    assert (answer.status, len(requests)) == (307, 1)


async def test_a_request_on_a_connection_that_drops_is_not_sent_again():
    async def drop_the_second(writer, n):
        return "close" if n == 2 else await answering(b"200 OK")(writer, n)

    http = client()
    async with server(drop_the_second) as (port, requests):
        await http.request("DELETE", f"http://127.0.0.1:{port}/")
        with pytest.raises(HttpError) as failure:
            await http.request("DELETE", f"http://127.0.0.1:{port}/")

    assert (failure.value.may_have_arrived, len(requests)) == (True, 2)


async def test_a_refused_connection_is_known_not_to_have_arrived():
    with pytest.raises(HttpError, match=r"^connection refused$") as failure:
        await client().request("POST", f"http://127.0.0.1:{free_port()}/secret-path")

    assert not failure.value.may_have_arrived


@pytest.mark.parametrize(
    ("chunk", "pause", "seconds", "cause"),
    [(b"x", 0.02, 0.3, "timed out"), (b"x" * MAX_ANSWER_BYTES, 0, 30, "over the limit")],
    ids=["dripping", "flooding"],
)
async def test_an_endless_answer_is_cut_off(chunk, pause, seconds, cause):
    async def endless(writer, n):
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while not writer.is_closing():
            writer.write(chunk)
            await writer.drain()
            await asyncio.sleep(pause)

    async with server(endless) as (port, _):
        with pytest.raises(HttpError, match=cause):
            await client(seconds).request("GET", f"http://127.0.0.1:{port}/")


async def test_tls_trusts_only_the_systems_certificates(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    options = "-x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    options += f" -addext basicConstraints=CA:false -keyout {key} -out {certificate}"
    subprocess.run(["openssl", "req", *options.split()], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    async with server(answering(b"200 OK"), ssl=context) as (port, requests):
        with pytest.raises(HttpError, match="certificate"):
            await client().request("POST", f"https://127.0.0.1:{port}/")
        assert not requests

        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert (await client().request("POST", f"https://127.0.0.1:{port}/")).ok


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_proxy_gets_calls_for_elsewhere_and_never_for_loopback(monkeypatch, host):
    async with (
        server(answering(b"403 No")) as (proxy, _),
        server(answering(b"200 OK")) as (port, _),
    ):
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy}")
        for name in ("no_proxy", "NO_PROXY", "HTTP_PROXY"):
            monkeypatch.delenv(name, raising=False)
        http = Http(timedelta(seconds=5))

        assert (await http.request("GET", f"http://{host}:{port}/")).status == 200
        assert (await http.request("GET", "http://executor.invalid/")).status == 403
        await http.close()


async def test_no_proxy_is_followed(monkeypatch):
    async with (
        server(answering(b"403 No")) as (proxy, _),
        server(answering(b"200 OK")) as (port, _),
    ):
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy}")
        monkeypatch.setenv(
            "no_proxy", "0.0.0.0"
        )  # This machine, under a name that is not loopback.
        monkeypatch.delenv("NO_PROXY", raising=False)
        http = Http(timedelta(seconds=5))

        assert (await http.request("GET", f"http://0.0.0.0:{port}/")).status == 200
        await http.close()


def test_no_ca_certificates_is_said_in_words(monkeypatch, tmp_path):
    (tmp_path / "none.pem").touch()
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "none.pem"))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))

    with pytest.raises(Invalid, match="install the system's CA certificates"):
        Http(timedelta(seconds=5))


@pytest.mark.parametrize(("size", "connections"), [(5000, 2), (100_000, 3)])
async def test_connections_are_used_again_only_once_answers_have_proved_small(size, connections):
    used = set()

    async def respond(writer, n):
        used.add(writer)
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (size, b"x" * size))

    http = client()
    async with server(respond) as (port, _):
        for _ in range(3):
            answer = await http.request("GET", f"http://127.0.0.1:{port}/", in_memory=4096)
            assert (len(answer.body), answer.load().body) == (0, b"x" * size)
            await asyncio.sleep(0.05)  # For its connection to come back to the pool.

    assert len(used) == connections


async def test_answers_that_stall_halfway_hold_up_no_other():
    async def respond(writer, n):
        sent = 5000 if n > 40 else 10
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 5000\r\n\r\n" + b"x" * sent)

    http = client(60)
    async with server(respond) as (port, requests):
        ask = lambda: http.request("GET", f"http://127.0.0.1:{port}/", in_memory=4096)  # noqa: E731
        stalled = [asyncio.create_task(ask()) for _ in range(40)]
        await eventually(lambda: len(requests) == 40)

        assert (await ask()).size == 5000
        assert all([task.cancel() for task in stalled])  # noqa: C419 - every one
