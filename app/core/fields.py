"""The vocabulary of everything that users send: names, durations, times, URLs and secrets."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Self
from urllib.parse import urlsplit
from uuid import UUID

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
    TypeAdapter,
    ValidationError,
)

from app.core.cipher import Cipher
from app.core.durations import FORMS, format_duration, parse_duration
from app.core.errors import Invalid
from app.core.text import check_text
from app.guest.protocol import secret_key

MASK = "********"
REVEAL = {"reveal": True}
FOR_ADMINS = {"admin": True}
MAX_LABELS = 64
NO_WAIT, LONGEST_WAIT = timedelta(), timedelta(minutes=5)
NEW_SECRET_BYTES = 24
"""The least that Standard Webhooks allows."""

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:@-]{0,199}")
_TIME = re.compile(r"\d{4}-\d\d-\d\d[Tt ]\d\d:\d\d:\d\d(\.\d+)?([Zz]|[+-]\d\d:\d\d)")
_USUAL_UUID = re.compile("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_HTTP_URL = TypeAdapter(HttpUrl)


class Encrypted(str):
    """A secret as it is stored, on its way back into the database unread."""


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @classmethod
    def parse(cls, data: object) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise Invalid(describe(error.errors())) from None

    def stored(self, cipher: Cipher | None = None) -> dict[str, Any]:
        """With its secrets, which every other dump masks: encrypted, if there is a `cipher`."""
        return self.model_dump(mode="json", context=cipher or REVEAL)

    def __repr_args__(self) -> Any:
        return self.model_dump(mode="json").items()


def describe(errors: Any) -> str:
    """One line for Pydantic's errors. It leaves out the input, which may be a secret."""

    def line(error: Any) -> str:
        where = ".".join(str(part) for part in error["loc"] if part not in ("body", "query"))
        why = error["msg"].removeprefix("Value error, ")
        if error["type"] == "extra_forbidden":
            why = "unknown field; check its spelling or remove it"
        elif error["type"] in ("too_long", "string_too_long") and isinstance(
            error.get("input"), str
        ):
            why = f"is too long; use at most {error['ctx']['max_length']} characters"
        return f"{where}: {why}" if where else str(why)

    return "; ".join(line(error) for error in errors[:5])


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{name[:60]!r} is not a valid name: use up to 200 letters, digits and . _ : @ -, "
            "starting with a letter or digit"
        )
    return name


def split_pair(pair: str) -> tuple[str, str]:
    key, equals, value = pair.partition("=")
    if not equals:
        raise Invalid(f"{pair[:60]!r} is not a filter: write it as key=value")
    return key, value


def pair_readings(pair: str) -> list[tuple[str, str]]:
    """A key may hold `=` too, so each one may be where the value begins."""
    split_pair(pair)
    return [(pair[:at], pair[at + 1 :]) for at, sign in enumerate(pair) if sign == "="][:8]


def _duration(value: object) -> timedelta:
    return value if isinstance(value, timedelta) else parse_duration(value)


def _wait(value: object) -> timedelta:
    if (span := NO_WAIT if value in ("0", "0s") else _duration(value)) > LONGEST_WAIT:
        raise ValueError(f"may be at most {format_duration(LONGEST_WAIT)}; then ask again")
    return span


def parse_timer(value: object) -> timedelta | None:
    if isinstance(value, timedelta):
        return value
    return None if value == "off" else parse_duration(value, f"{FORMS}, or off")


def _moment(value: object) -> datetime:
    if isinstance(value, str) and _TIME.fullmatch(value):
        value = datetime.fromisoformat(value.upper())
    if not isinstance(value, datetime) or value.tzinfo is None or not 1970 <= value.year < 3000:
        raise ValueError(
            f"{str(value)[:60]!r} is not an RFC 3339 time with an offset: "
            "write it like 2030-01-31T18:00:00Z or 2030-01-31T19:00:00+01:00"
        )
    return value.astimezone(UTC)


def _task_id(id: str) -> str:
    try:
        return id if _USUAL_UUID.fullmatch(id) else str(UUID(id))
    except ValueError:
        raise ValueError(f"{id[:60]!r} is not a task id, which is a UUID") from None


def _url(url: str) -> str:
    try:
        parsed = _HTTP_URL.validate_python(check_text(url))
    except ValidationError:
        raise ValueError("must be an http:// or https:// URL") from None
    if parsed.password:
        raise ValueError("must not hold a password, since URLs are shown and logged")
    return url


def _signing_secret(secret: str) -> str:
    secret_key(secret)
    return secret


def check_new_secret(secret: str, old: str | None, field: str = "secret") -> None:
    """A shorter signing secret may stay where it is in use."""
    if secret != old and len(secret_key(secret)) < NEW_SECRET_BYTES:
        raise Invalid(
            f"{field}: a new signing secret needs at least {NEW_SECRET_BYTES} bytes: "
            "make one with `ebbtide secret`"
        )


def _unmasked(secret: str) -> str:
    if secret == MASK or secret.endswith(f"/{MASK}"):
        raise ValueError("is the mask that reads show in place of a secret: send the secret itself")
    return secret


def _mask(secret: str, info: SerializationInfo, shown: str = MASK) -> str:
    if not isinstance(info.context, Cipher):
        return secret if info.context == REVEAL else shown
    if isinstance(secret, Encrypted):
        return str(secret)
    return info.context.encrypt(secret, repeatable=True)


def _mask_path(url: str, info: SerializationInfo) -> str:
    parts = urlsplit(url)
    host_alone = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/{MASK}"
    return _mask(url, info, url if info.context == FOR_ADMINS else host_alone)


Name = Annotated[str, AfterValidator(check_name)]
TaskId = Annotated[str, AfterValidator(_task_id)]
Text = Annotated[str, AfterValidator(check_text)]
Line = Annotated[str, Field(min_length=1, max_length=1000), AfterValidator(check_text)]
Labels = Annotated[
    dict[Line, Annotated[str, Field(max_length=1000), AfterValidator(check_text)]],
    Field(max_length=MAX_LABELS),
]
Price = Annotated[float, Field(ge=0, le=1e9)]
Url = Annotated[str, AfterValidator(_url)]
Secret = Annotated[Text, AfterValidator(_unmasked), PlainSerializer(_mask, return_type=str)]
SecretUrl = Annotated[Url, AfterValidator(_unmasked), PlainSerializer(_mask_path, return_type=str)]
"""Its path may be a credential, so all but admins are shown only its host."""
SigningSecret = Annotated[Secret, AfterValidator(_signing_secret)]
Moment = Annotated[
    datetime,
    PlainValidator(_moment, json_schema_input_type=datetime),
    PlainSerializer(datetime.isoformat, return_type=str, when_used="json"),
]
Duration = Annotated[
    timedelta,
    PlainValidator(_duration, json_schema_input_type=str),
    PlainSerializer(format_duration),
]
Timer = Annotated[
    timedelta | None,
    PlainValidator(parse_timer, json_schema_input_type=str),
    PlainSerializer(lambda span: format_duration(span) if span else "off", return_type=str),
]
"""A duration, or `off` (None)."""
Wait = Annotated[timedelta, PlainValidator(_wait, json_schema_input_type=str)]
"""How long a request may wait for its answer."""
