from datetime import timedelta

import pytest
from hypothesis import given, settings, strategies

from app.core.durations import format_duration, parse_duration, roughly


@settings(derandomize=True, database=None)
@given(strategies.integers(1, 36_525 * 86_400_000))
def test_what_is_written_reads_back(milliseconds):
    span = timedelta(milliseconds=milliseconds)

    assert parse_duration(format_duration(span)) == span


@pytest.mark.parametrize("text", ["0", "0s", "30", 30, "", "-1h", "1.5h", "1m1h", "36526d", "1s\n"])
def test_a_bad_duration_is_refused_with_the_forms_that_are_accepted(text):
    with pytest.raises(ValueError, match="such as 500ms, 90s, 1h30m or 3d"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("exact", "rough"), [("20s", "20 s"), ("59m59s", "1 h"), ("75m", "75 min"), ("3d30s", "3 d")]
)
def test_sentences_round(exact, rough):
    assert roughly(parse_duration(exact)) == rough
