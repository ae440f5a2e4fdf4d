"""The far side of a signed POST: an executor, or a webhook channel."""

import asyncio
import inspect

import orjson
from aiohttp import web

from app.guest.protocol import new_secret


class Receiver:
    """`answer` is a status, a dict (200 with that JSON), a `web.Response`, "hang" (until
    `release()`), or a function of the parsed body, plain or async, that returns one of those."""

    def __init__(self):
        self.secret = new_secret()
        self.answer = 200
        self.received = []
        """Parsed bodies, in order of arrival."""
        self.raw = []
        """(headers, bytes) for each of them."""
        self._released = asyncio.Event()

    async def __aenter__(self):
        app = web.Application(client_max_size=2**24)
        app.router.add_post("/{tail:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/"
        return self

    async def __aexit__(self, *_):
        self.release()
        await self._runner.cleanup()

    def release(self):
        """Answers 200 to everything that hangs."""
        self._released.set()
        self._released = asyncio.Event()

    def deliveries(self, task):
        return [body for body in self.received if body["hub_task_id"] == task]

    def events(self, type):
        return [body["data"] for body in self.received if body["type"] == type]

    async def _handle(self, request):
        raw = await request.read()
        self.raw.append((dict(request.headers), raw))
        self.received.append(body := orjson.loads(raw))
        answer = self.answer(body) if inspect.isroutine(self.answer) else self.answer
        answer = await answer if inspect.isawaitable(answer) else answer
        if isinstance(answer, web.Response):
            copy = web.Response(status=answer.status, body=answer.body, headers=answer.headers)
            if answer.chunked:
                copy.enable_chunked_encoding()
            return copy
        if answer == "hang":
            await self._released.wait()
            return web.Response()
        return (
            web.json_response(answer) if isinstance(answer, dict) else web.Response(status=answer)
        )
