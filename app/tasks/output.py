"""What a task's run prints, and following that as it goes.

A stream is stored as pieces that never change. Places in it are counted in characters, the smallest
of the usual measures, so an executor that counts otherwise leaves a gap and is told.
"""

from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from pydantic import BaseModel, Field

from app.core.errors import Invalid
from app.core.fields import Model
from app.db.database import as_json
from app.db.together import Together
from app.hub import Hub
from app.tasks.transitions import unknown_task

Stream = Literal["stdout", "stderr"]
STREAMS: tuple[Stream, ...] = get_args(Stream)

CAP_BYTES = 16 * 2**20
"""Of each stream."""
MAX_CHUNK = 2**20
MAX_PLACE = 2**53

_PIECE = 2**14
_MOST_AT_ONCE = 2**18
_MOST_IN_A_BATCH = 2**22

# The first piece is found by itself, since a gap may lie before it.
_READ = """
SELECT t.state, t.reason,
    CASE WHEN r.with_progress THEN t.progress END AS progress,
    ebbtide.may_print(t.ended_at, t.unstopped, t.target, :patience) AS open, (
    SELECT json_object_agg(s.key, json_build_array(
        coalesce((SELECT ends FROM ebbtide.output_end(t.id, s.key)), 0),
        ARRAY(
            SELECT json_build_array(ends, text) FROM ebbtide.output
            WHERE task = t.id AND stream = s.key AND ends > CAST(s.value AS int8)
              AND ends <= :most + (
                SELECT min(ends) FROM ebbtide.output
                WHERE task = t.id AND stream = s.key AND ends > CAST(s.value AS int8))
            ORDER BY ends LIMIT :most / 64
        )))
    FROM json_each_text(r.after) s) AS streams
FROM ROWS FROM (json_to_recordset(:readers) AS (task uuid, after json, with_progress boolean))
    WITH ORDINALITY AS r(task, after, with_progress, n)
LEFT JOIN LATERAL (SELECT * FROM ebbtide.tasks WHERE id = r.task LIMIT 1) t ON true ORDER BY n
"""


class Chunk(Model):
    stream: Stream = "stdout"
    offset: int = Field(ge=0, le=MAX_PLACE)
    """How many characters (Unicode code points) of this stream come before it."""
    text: str = Field(max_length=MAX_CHUNK)
    after_gap: bool = False
    """Some of what comes before it is lost, and will not be sent."""

    def pieces(self, task: str) -> Iterator[dict[str, Any]]:
        text = self.text.replace("\0", "\ufffd")
        for at in range(0, len(text), _PIECE):
            yield {
                "task": task,
                "stream": self.stream,
                "starts": self.offset + at,
                "text": text[at : at + _PIECE],
                "must_follow": not (at or self.after_gap),
            }


class Output(BaseModel):
    text: str
    """Where some was left out, a line in brackets says how much."""
    next: int
    """The `after` for what follows."""
    ended: bool
    """Nothing more will come."""
    left_out: int = 0
    """How many characters are missing from this text."""


@dataclass(slots=True)
class _Reader:
    task: str
    after: Mapping[Stream, int]
    with_progress: bool = False


@dataclass(slots=True)
class Standing:
    state: str
    reason: str | None
    progress: Any
    output: dict[Stream, Output]


async def read(hub: Hub, task: str, stream: Stream, after: int, seconds: float) -> Output:
    """Waits that long for there to be any."""
    with hub.news.watch(task, seconds) as watch:
        while True:
            output = (await _read(hub, _Reader(task, {stream: after}))).output[stream]
            if output.text or output.ended or not await watch.changed():
                return output


async def follow(
    hub: Hub, task: str, after: Mapping[Stream, int]
) -> AsyncGenerator[Standing, None]:
    """Yields at each change and every few seconds, until all is out or the process stops."""
    with hub.news.watch(task, seconds=30 * 86_400) as watch:
        while True:
            yield (standing := await _read(hub, _Reader(task, after, with_progress=True)))
            outputs = standing.output.values()
            if all(output.ended for output in outputs):
                return
            after = {stream: output.next for stream, output in standing.output.items()}
            if not (any(output.text for output in outputs) or await watch.changed()):
                return


@Together
async def _read(hub: Hub, readers: Sequence[_Reader]) -> list[Standing | Exception]:
    rows = await hub.db.all(
        _READ,
        readers=as_json(readers),
        patience=hub.settings.heartbeat_timeout,
        most=min(_MOST_AT_ONCE, _MOST_IN_A_BATCH // (2 * len(readers))),
    )
    return [_standing(reader, row) for reader, row in zip(readers, rows, strict=True)]


def _standing(reader: _Reader, row: Any) -> Standing | Exception:
    if row.state is None:
        return unknown_task(reader.task)
    outputs = {}
    for stream, place in reader.after.items():
        size, pieces = row.streams[stream]
        if place > size:
            return Invalid(f"after: {stream} ends at {size}; give 0, or the `next` of an answer")
        texts, left_out = [], 0
        for ends, text in pieces:
            if (gap := ends - len(text) - place) > 0:
                texts.append(f"\n[{gap:,} characters of {stream} are left out here]\n")
                left_out += gap
            texts.append(text[max(-gap, 0) :])
            place = ends
        ended = place == size and not row.open
        outputs[stream] = Output(text="".join(texts), next=place, ended=ended, left_out=left_out)
    return Standing(row.state, row.reason, row.progress, outputs)
