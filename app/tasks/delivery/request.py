"""Hands tasks to their executor, built from the database the same way every time."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass

import orjson

from app.core.cipher import Cipher, WrongKey
from app.core.errors import Invalid
from app.core.outbound.http import Answer, HttpError
from app.guest.protocol import sign
from app.hub import Hub, Signer
from app.tasks.delivery import response
from app.tasks.delivery.response import Outcome, Result
from app.tasks.targets import Destination, Target, read_destination
from app.tasks.transitions import Ending, expiry
from app.vms.state import GONE

MAX_BATCH_BYTES = 4 * 2**20

_ANSWER_IN_MEMORY = 4096  # Thousands may wait to be settled at once.


@dataclass(slots=True)
class Delivery:
    """A claimed outbox row, with all of its task's context."""

    task: str
    lane: str
    fence: int
    attempts: int
    orphan: str | None
    may_have_arrived: bool
    last_error: str | None
    probe: bool
    state: str | None
    """None, like all that follows, if the task's row was deleted by hand."""
    rescues: int
    age: float
    expired: bool
    now: float
    prompt: str
    secrets: str | None
    model_params: str
    metadata: str
    target: str | None
    destination: str | None
    preset: str | None
    preset_context: str | None
    vm: str | None
    vm_state: str | None


@dataclass(slots=True)
class Post:
    """What one POST carries. With no target, a task that is not to be sent, and its outcome."""

    lane: str
    items: list[Delivery]
    bodies: list[bytes]
    target: Destination | None = None
    withheld: Outcome | None = None
    size: int = 0

    @property
    def is_batch(self) -> bool:
        return bool(self.target and self.target.batch_size and not self.items[0].secrets)


def callback_token(signer: Signer, task: str) -> str:
    return "ebt_task_" + signer.sign(b"task", task)


def pack(
    claimed: Iterable[Delivery], signer: Signer, public_url: str, cipher: Cipher
) -> list[Post]:
    posts: list[Post] = []
    filling: dict[str, Post] = {}
    for item in claimed:
        # Python may take four bytes for each character, and the item stays until it is settled.
        prompt, item.prompt = item.prompt, ""
        target = _target_or_obstacle(item, cipher)
        if isinstance(target, Outcome):
            posts.append(Post(item.lane, [item], [], withheld=target))
            continue
        body = _body(item, prompt, target, signer, public_url)
        if item.secrets:
            posts.append(_with_secrets(item, item.secrets, body, target, cipher))
            continue
        post = filling.get(item.lane)
        if (
            post is None
            or len(post.items) >= (target.batch_size or 1)
            or post.size + len(body) > MAX_BATCH_BYTES
        ):
            post = filling[item.lane] = Post(item.lane, [], [], target)
            posts.append(post)
        post.items.append(item)
        post.bodies.append(body)
        post.size += len(body)
    return posts


def _with_secrets(
    item: Delivery, secrets: str, delivery: bytes, target: Destination, cipher: Cipher
) -> Post:
    """Alone and wrapped, so that an executor that knows nothing of secrets finds no task to run."""
    try:
        body = b'{"secrets":%b,"with_secrets":%b}' % (cipher.decrypt(secrets).encode(), delivery)
    except WrongKey:
        ending = Ending(item.task, "failed", "secrets_lost", "secret_key cannot decrypt them")
        return Post(item.lane, [item], [], withheld=Outcome(Result.UNDELIVERABLE, ending))
    return Post(item.lane, [item], [body], target, size=len(body))


@dataclass(slots=True)
class Unread:
    """A large answer, which stays in its file until its turn to be settled."""

    answer: Answer


async def send(hub: Hub, post: Post) -> list[Outcome] | Unread:
    """One attempt. Returns an outcome for each task."""
    first, target = post.items[0], post.target
    if target is None:
        assert post.withheld
        return [post.withheld]
    message_id, body = first.task, post.bodies[0]
    if post.is_batch:
        message_id = f"batch_{first.fence}_{first.task}"
        body = b'{"deliveries":[%b]}' % b",".join(post.bodies)
    headers = sign(target.secret, message_id, int(first.now), body)
    try:
        answer = await hub.http.request(
            "POST", target.url, headers=headers, body=body, in_memory=_ANSWER_IN_MEMORY
        )
    except HttpError as error:
        failure = Outcome(Result.FAILING, None, str(error), None, error.may_have_arrived)
        return [failure if target.vouched_for else response.unquoted(failure)] * len(post.items)
    if answer.status == 413 and (half := len(post.items) // 2):  # Too much at once for a proxy.
        parts = slice(half), slice(half, None)
        halves = [Post(post.lane, post.items[p], post.bodies[p], target) for p in parts]
        sent = await asyncio.gather(*(send(hub, part) for part in halves))
        return [outcome for pair in zip(halves, sent, strict=True) for outcome in outcomes(*pair)]
    return Unread(answer) if answer.rest else _read(post, answer)


def outcomes(post: Post, sent: list[Outcome] | Unread) -> list[Outcome]:
    return _read(post, sent.answer.load()) if isinstance(sent, Unread) else sent


def _read(post: Post, answer: Answer) -> list[Outcome]:
    first = post.items[0]
    if post.is_batch:
        return response.read_batch(answer, [item.task for item in post.items], first.now)
    read = response.read_with_secrets if first.secrets else response.read
    outcome = read(answer, first.task, first.now)
    return [outcome if post.target and post.target.vouched_for else response.unquoted(outcome)]


def _body(item: Delivery, prompt: str, target: Target, signer: Signer, public_url: str) -> bytes:
    roomy = orjson.dumps(
        {
            "hub_task_id": item.task,
            "prompt": prompt,
            "model_params": orjson.Fragment(item.model_params),
            "metadata": orjson.Fragment(item.metadata),
            "agent": item.preset_context and orjson.Fragment(item.preset_context),
            "target_type": target.type,
            "vm": item.vm,
            "previously_accepted": item.state != "queued",
            "callback": {
                "url": f"{public_url}/v1/tasks/{item.task}",
                "token": callback_token(signer, item.task),
            },
        }
    )
    return bytes(memoryview(roomy))  # A copy, as orjson keeps room for the worst case of escaping.


def _target_or_obstacle(item: Delivery, cipher: Cipher) -> Destination | Outcome:
    if item.state != "queued" and not item.rescues:
        return Outcome(Result.UNNEEDED)  # The executor has been heard from since, or it is gone.
    if ending := _ending(item):
        return Outcome(Result.UNDELIVERABLE, ending)
    if item.vm and item.vm_state != "running":
        return Outcome(Result.VM_ASLEEP)
    try:
        return read_destination(item.destination, cipher)
    except Invalid as error:
        return Outcome(Result.FAILING, error=f"its target's settings cannot be read: {error}")


def _ending(item: Delivery) -> Ending | None:
    """A task is never sent with part of its context."""
    if item.expired:
        return expiry(item.task, item.may_have_arrived, item.last_error)
    if item.vm_state in GONE:
        return Ending(item.task, "cancelled", "vm_recycled")
    if item.vm is not None and item.vm_state is None:
        return Ending(item.task, "failed", "vm_not_found", f"there is no VM {item.vm!r}")
    if item.preset is not None and item.preset_context is None:
        return Ending(item.task, "failed", "agent_not_found", f"there is no agent {item.preset!r}")
    if item.destination is not None:
        return None
    if item.target is not None:
        return Ending(
            item.task, "failed", "target_not_found", f"there is no target {item.target!r}"
        )
    return Ending(item.task, "failed", "executor_not_found", f"VM {item.vm!r} has no executor")
