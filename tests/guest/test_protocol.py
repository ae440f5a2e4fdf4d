import time
from datetime import UTC, datetime

import pytest
from standardwebhooks import Webhook

from app.guest.protocol import ClockBehindError, SignatureError, new_secret, sign, verify

SECRET, BODY, NOW = new_secret(), '{"prompt": "潮 🌊"}'.encode(), 1_800_000_000


def test_the_reference_library_accepts_our_signature():
    headers = sign(SECRET, "t1", int(time.time()), BODY)
    assert Webhook(SECRET).verify(BODY, headers) == {"prompt": "潮 🌊"}


def test_the_reference_signature_is_accepted_among_others():
    theirs = Webhook(SECRET).sign("t1", datetime.fromtimestamp(NOW, UTC), BODY.decode())
    headers = {"webhook-id": "t1", "webhook-timestamp": str(NOW)}
    headers["webhook-signature"] = f"v1,AAAA v2,BBBB {theirs}"
    assert verify(SECRET, headers, BODY, NOW) == "t1"


@pytest.mark.parametrize("name", ["webhook-id", "webhook-timestamp", "webhook-signature"])
@pytest.mark.parametrize("value", ["", "é²", str(NOW + 1), "9" * 5000], ids=lambda v: v[:10])
def test_a_changed_header_is_refused(name, value):
    with pytest.raises(SignatureError):
        verify(SECRET, sign(SECRET, "t1", NOW, BODY) | {name: value}, BODY, NOW)


def test_a_changed_body_is_refused():
    with pytest.raises(SignatureError, match="does not match"):
        verify(SECRET, sign(SECRET, "t1", NOW, BODY), BODY + b" ", NOW)


def test_a_signature_is_good_for_five_minutes_either_way():
    headers = sign(SECRET, "t1", NOW, BODY)
    assert verify(SECRET, headers, BODY, NOW + 300) == verify(SECRET, headers, BODY, NOW - 300)
    with pytest.raises(SignatureError, match="301 s ago"):
        verify(SECRET, headers, BODY, NOW + 301)
    with pytest.raises(ClockBehindError):
        verify(SECRET, headers, BODY, NOW - 301)
