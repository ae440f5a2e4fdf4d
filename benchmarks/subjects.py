"""What the calls in `interfaces` act on. Each thing is made before the clock starts."""

import asyncio
import itertools
from datetime import timedelta
from urllib.parse import urlencode

import orjson
import urllib3

from app.access.tokens import callback_token
from app.events import links
from app.hub import open_hub
from benchmarks.rig import PROMPT, SECRET, TOKEN

_TASK = {"prompt": PROMPT, "target": "sink"}
_QUIET_PROVIDER = """
INSERT INTO ebbtide.providers (name, spec, has_uids, identity, other_identity)
SELECT %s, spec, false, 'here', %s FROM ebbtide.providers WHERE name = 'sink' RETURNING name
"""
_MISSING_VM = """
INSERT INTO ebbtide.vms (id, ref, provider, missing_since, review_at)
VALUES (%(name)s, %(name)s, %(name)s, now() - interval '30 d', NULL)
"""


class Subjects:
    """For `str.format_map`. A method makes a new thing each time, and an attribute is shared."""

    def __init__(self, hub):
        self._hub, self._count, self._pool = hub, itertools.count(), urllib3.PoolManager()
        self.admin, self.secret, self.sink = TOKEN, SECRET, f"{hub.rig.sink.url}/0"
        self._specs = {
            "agents": {},
            "policies": {"sleep_after": "1h"},
            "targets": {"url": self.sink, "secret": SECRET},
            "providers": {"kind": "http", "url": self.sink, "mode": "observe"},
            "channels": {"kind": "webhook", "url": self.sink, "secret": SECRET},
        }
        self.fleet_file = hub.rig.folder / "fleet.toml"
        self.fleet_file.write_text('[policies.default]\nrecycle_after = "10d"\n')
        asyncio.run(self._sign())

        self.printed = self.task()
        for piece in range(16):
            chunk = {"offset": piece * 16_000, "text": f"{'x' * 79}\n" * 200}
            hub.api("POST", f"/v1/tasks/{self.printed}/output", chunk)
        hub.api("POST", f"/v1/tasks/{self.printed}/complete")
        for _ in range(5):
            hub.api("POST", "/v1/tasks/batch", {"tasks": [_TASK | {"order_key": "long"}] * 1000})
        self.last_in_line = hub.api("POST", "/v1/tasks", _TASK | {"order_key": "long"})["id"]

    async def _sign(self):
        async with open_hub(self._hub.cluster.settings) as hub:
            self._signer, now = await hub.signer(), await hub.db.now()
            keep = await links.keep_url(hub, "vm-0000020", now + timedelta(days=1))
            owner = await links.owner_url(hub, "ci@example.com", now)
        self.keep, self.owner = (url.rpartition("/")[2] for url in (keep, owner))

    def __getitem__(self, name):
        if name in self._specs:
            return self._hub.api("PUT", f"/v1/{name}/s{self.n()}", self._specs[name])["name"]
        subject = getattr(self, name)
        return subject() if callable(subject) else subject

    def n(self):
        return next(self._count)

    def vm(self):
        return self._hub.api("PUT", f"/v1/vms/subject-{self.n()}", {"provider": "sink"})["id"]

    def leaked(self):
        self._hub.api("POST", f"/v1/vms/{(id := self.vm())}/recycle")
        return self._hub.value(
            "UPDATE ebbtide.vms SET leaked = true WHERE id = %s RETURNING id", id
        )

    def task(self):
        return self._hub.api("POST", "/v1/tasks", _TASK)["id"]

    def ended(self):
        self._hub.api("POST", f"/v1/tasks/{(id := self.task())}/cancel")
        return id

    def token(self):
        self._hub.api("POST", "/v1/tokens", token := self._body("token"))
        return token["name"]

    def moved(self):
        """A provider at which another backend now answers."""
        return self._hub.value(_QUIET_PROVIDER, f"moved-{self.n()}", "elsewhere")

    def deserted(self):
        """A provider whose VM has long been missing."""
        name = self._hub.value(_QUIET_PROVIDER, f"deserted-{self.n()}", None)
        self._hub.sql.execute(_MISSING_VM, {"name": name})
        return name

    def inventory(self):
        rows = (f"{vm['id']},{vm['owner']}\n" for vm in self._body("import")["vms"])
        (path := self._hub.rig.folder / "inventory.csv").write_text("id,owner\n" + "".join(rows))
        return path

    def question(self):
        return self._note("sleep_form")

    def answers(self):
        return self._note("wake_form")

    def _note(self, form):
        return self.request("POST", "/vms", form)().headers["location"].rpartition("/")[2]

    def request(self, method, path, body=None):
        """A call that sends it. A page may answer with a redirect, which is not followed."""
        headers, data = {"authorization": f"Bearer {TOKEN}"}, None
        if body and body.endswith("_form"):
            headers["content-type"] = "application/x-www-form-urlencoded"
            data = urlencode(self._body(body), doseq=True)
        elif body:
            data = orjson.dumps(self._specs[body] if body in self._specs else self._body(body))

        def send():
            url = self._hub.api.url + path
            answer = self._pool.request(method, url, body=data, headers=headers, retries=False)
            assert answer.status < 400, (method, path, answer.status, answer.data[:500])
            return answer

        return send

    def _body(self, name):
        ten = range(10)
        return {
            "task": lambda: _TASK,
            "tasks": lambda: {"tasks": [_TASK] * 100},
            "chunk": lambda: {"offset": 0, "text": PROMPT},
            "reports": lambda: {"reports": [self._report(self.task()) for _ in ten]},
            "reason": lambda: {"reason": "because"},
            "vm": lambda: {"provider": "sink"},
            "sandbox": lambda: {"id": f"sandbox-{self.n()}", "provider": "sink"},
            "import": lambda: {"vms": [self._imported() for _ in range(100)]},
            "owner": lambda: {"owner": "someone"},
            "report": lambda: {"status": "active"},
            "signals": lambda: {"activity": [f"vm-{n:07}" for n in range(1, 101)]},
            "taskflow": lambda: {"vm_id": self.vm()},
            "retention": lambda: {"retention": "30d"},
            "token": lambda: {"name": f"t{self.n()}", "scopes": ["read"]},
            "timers": lambda: {"sleep_after": "30m"},
            "mode": lambda: {"mode": "sleep"},
            "fleet": lambda: {"policies": {"default": {"recycle_after": "10d"}}},
            "wake_form": lambda: {"action": "wake", "id": [self.vm() for _ in ten]},
            "sleep_form": lambda: {"action": "sleep", "id": [self.vm() for _ in ten]},
            "cancel_form": lambda: {"action": "cancel", "id": self.task(), "confirmed": True},
            "keep_form": lambda: {"action": "keep", "vm": "vm-0000180"},
            "login_form": lambda: {"token": TOKEN},
        }[name]()

    def _report(self, task):
        return {"task": task, "token": callback_token(self._signer, task), "progress": 1}

    def _imported(self):
        return {"id": f"imported-{self.n()}", "provider": "sink", "owner": "someone"}
