"""A policy: how long a VM may be quiet before it sleeps, is warned about, and is recycled."""

from datetime import date, timedelta
from functools import cached_property
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

from pydantic import Field, PlainSerializer, PlainValidator, field_validator, model_validator

from app.core.fields import Duration, Model, Timer
from app.vms.weeks import SleepWindow, WakeTimes

LONGEST_DEBOUNCE = timedelta(seconds=30)


def _date(value: object) -> date:
    try:
        return date.fromisoformat(str(value))
    except ValueError:
        raise ValueError(f"{str(value)[:60]!r} is not a date: write it like 2030-12-25") from None


_AS_TEXT = PlainSerializer(str, return_type=str)
_Window = Annotated[
    SleepWindow, PlainValidator(SleepWindow.parse, json_schema_input_type=str), _AS_TEXT
]
_Wakes = Annotated[WakeTimes, PlainValidator(WakeTimes.parse, json_schema_input_type=str), _AS_TEXT]
_Date = Annotated[date, PlainValidator(_date, json_schema_input_type=date), _AS_TEXT]


_Threshold = Annotated[float, Field(gt=0, le=1e9, strict=True)]


class Measure(Model):
    """Use above either of these is activity."""

    cpu: _Threshold
    """In percent of one core."""
    network: _Threshold | None = None
    """In KiB/s, in and out together."""

    def is_exceeded(self, cpu: float, network: float | None) -> bool:
        return cpu > self.cpu or bool(self.network and network and network > self.network)


class Policy(Model):
    sleep_after: Timer = timedelta(minutes=15)
    warn_before: tuple[Duration, ...] = Field((timedelta(hours=1),), max_length=10)
    """Lead times. An empty list, or `off`, sends no warning."""
    recycle_after: Timer = None
    """Left out, an idle VM is never deleted."""
    max_lifetime: Timer = None
    sleep_window: _Window | None = None
    wake_at: _Wakes | None = None
    holidays: tuple[_Date, ...] = Field((), max_length=1000)
    """Days on which `wake_at` starts nothing."""
    owner_stay_up: Timer = timedelta(days=1)
    """How far ahead an owner may have a VM stay up. `off` does not let them."""
    owner_away: Timer = timedelta(days=30)
    """How far ahead an owner may say that they are away. `off` does not let them."""
    measure: Measure | None = None
    """Makes the provider's own figures a witness, without which no VM is idle."""
    snapshot_before_recycle: bool = False
    snapshot_retention: Timer = None
    """How long after the recycle its snapshot is deleted. Left out, it never is."""

    @field_validator("warn_before", "holidays", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        return [] if given == "off" else [given] if isinstance(given, str) else given

    @field_validator("sleep_window", "wake_at", "measure", mode="before")
    @classmethod
    def _unless_off(cls, given: Any) -> Any:
        return None if given == "off" else given

    @model_validator(mode="after")
    def _window_needs_a_timer(self) -> Self:
        if self.sleep_window and not self.sleep_after:
            raise ValueError("sleep_window limits when sleep_after acts, so set sleep_after too")
        return self

    @property
    def zone(self) -> ZoneInfo | None:
        return next((week.zone for week in (self.wake_at, self.sleep_window) if week), None)

    @cached_property
    def lead(self) -> timedelta:
        """A full lead time: that of the first warning."""
        return max(self.warn_before, default=timedelta())

    @property
    def debounce(self) -> timedelta:
        timers = (self.sleep_after, self.recycle_after, self.max_lifetime, *self.warn_before)
        return min([LONGEST_DEBOUNCE, *(timer / 10 for timer in timers if timer)])

    def ends_vms_sooner_than(self, other: "Policy") -> bool:
        never = timedelta.max
        return (self.recycle_after or never) < (other.recycle_after or never) or (
            self.max_lifetime or never
        ) < (other.max_lifetime or never)
