"""Apprise channels, against a real SMTP server."""

import asyncio
import email
import email.policy
import re

import pytest
from aiosmtpd.smtp import SMTP

from app.events.wording import for_people
from tests.support.lifecycle import WARNING, after, alerts, state


class Mailbox:
    def __init__(self):
        self.mail = []
        """(recipients, message) for each arrival."""

    async def handle_DATA(self, server, session, envelope):
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        self.mail.append((envelope.rcpt_tos, message))
        return "250 OK"


@pytest.fixture
async def mailbox():
    mailbox = Mailbox()
    listen = asyncio.get_running_loop().create_server
    server = await listen(lambda: SMTP(mailbox, hostname="localhost"), "127.0.0.1", 0)
    port = server.sockets[0].getsockname()[1]
    mailbox.url = f"mailto://127.0.0.1:{port}?from=ebbtide@example.com"
    yield mailbox
    server.close()


async def test_a_warning_arrives_by_mail_with_a_link_that_works(fleet, api, mailbox):
    await fleet.put("channels/mail", kind="apprise", url=f"{mailbox.url}&to=ops@example.com")
    vm = await fleet.idle_vm()

    await fleet.settle()

    ((recipients, message),) = mailbox.mail
    when = f"{(await fleet.get(vm)).recycle_at:%a %d %b %Y, %H:%M:%S} UTC"
    assert recipients == ["ops@example.com"]
    assert message["subject"] == f"VM {vm} will be deleted on {when}"
    text = message.get_body(("plain",)).get_content()
    assert "idle for 3 d" in text
    assert (await api.post(re.search(r"/keep/\S+", text)[0], token=None)).status == 200


async def test_each_owner_gets_their_own_mail_and_a_bad_address_spoils_nothing(fleet, mailbox):
    await fleet.put("channels/mail", kind="apprise", url=mailbox.url, to="owner", events=[WARNING])
    bad = ("a@example.com, b@example.com", "not-an-address", "a@example.com\nBcc: b@example.com")
    kept = [await fleet.add_vm(owner=owner) for owner in bad]
    warned = await fleet.idle_vm(owner="ana+vms@example.com")

    await fleet.settle()
    await after(fleet, "61m")

    assert [recipients for recipients, _ in mailbox.mail] == [["ana+vms@example.com"]]
    assert await state(fleet, warned) == "recycled"
    assert [*fleet.provider.machines] == kept
    raised = await alerts(fleet)
    assert "warning_undelivered" in raised and "channel_failing" not in raised


async def test_the_url_is_never_shown_even_when_it_fails(fleet, api, mailbox, caplog):
    url = mailbox.url.replace("//", "//ops:hunter2@") + "&to=ops@example.com"  # It takes no login.
    await fleet.put("channels/mail", kind="apprise", url=url)
    await fleet.idle_vm()
    await fleet.settle()

    answers = [
        await api.post("/v1/channels/mail/test"),
        await api.put("/v1/channels/bad", {"kind": "apprise", "url": "nothing://hunter2"}),
        *[await api.get(f"/v1/{path}") for path in ("channels", "status", "events")],
    ]

    assert [answer.status for answer in answers] == [502, 422, 200, 200, 200]
    assert "hunter2" not in "".join(answer.text for answer in answers) + caplog.text


def test_messages_for_people_hold_no_free_text_and_no_mention():
    data = {"vm": "x@everyone", "owner": "<!channel>", "reason": "<b>", "error": "<b>"}

    for type in ("vm.leaked", "vm.wake_failed", "vm.unavailable"):
        text = " ".join(for_people(type, data, "https://ebbtide.example"))
        assert "<" not in text and "@everyone" not in text
