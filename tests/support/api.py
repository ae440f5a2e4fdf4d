"""The API, served in the test's own event loop, and a client for it."""

import socket
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache

import aiohttp
import orjson
import uvicorn

from app.api.express import Express
from app.api.server import create_api

ADMIN_TOKEN = "admin-token-for-tests"


@dataclass
class Reply:
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return orjson.loads(self.body)

    @property
    def text(self):
        return self.body.decode()

    @property
    def detail(self):
        assert self.headers["content-type"] == "application/problem+json"
        return self.json["detail"]

    def ok(self):
        """The body of an answer that must be a success."""
        assert 200 <= self.status < 300, (self.status, self.text)
        return self.json if self.body else None


class Client:
    """`await api.post(path, json)`. `token=None` sends none; other options are aiohttp's."""

    def __init__(self, url, session):
        self.url, self.session = url, session

    async def request(self, method, path, json=None, *, token=ADMIN_TOKEN, headers=(), **options):
        headers = dict(headers) | ({"authorization": f"Bearer {token}"} if token else {})
        async with self.session.request(
            method, self.url + path, json=json, headers=headers, allow_redirects=False, **options
        ) as response:
            return Reply(response.status, response.headers, await response.read())

    def __getattr__(self, method):
        return lambda *args, **options: self.request(method.upper(), *args, **options)


_api = cache(lambda: create_api(None))  # Building the routes takes longer than most tests.


@asynccontextmanager
async def serving(hub):
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    hub.settings = hub.settings.model_copy(update={"public_url": url})
    _api().state.hub = hub
    config = uvicorn.Config(_api(), http=Express, log_config=None, access_log=False, lifespan="off")
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup([listener])
    try:
        async with aiohttp.ClientSession() as session:
            yield Client(url, session)
    finally:
        for listening in server.servers:
            listening.close()
        for task in server.server_state.tasks:
            task.cancel()
        for connection in [*server.server_state.connections]:
            connection.shutdown()
