import pytest

from fisheye_perception.config.loader import parse_room_config, parse_yaml
from fisheye_perception.config.working_hours import parse_working_hours
from fisheye_perception.errors import InputError

OFFICE = [(weekday, 9, 17) for weekday in range(5)]


def list_shifts(text):
    return [(day, start / 60, end / 60) for day, start, end in parse_working_hours(text).shifts]


def parse_room(line, directory):
    return parse_room_config(parse_yaml("cameras: {a: {source: a.mp4}}\n" + line), directory)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Mon-Fri 9:00-17:00", OFFICE),
        ("monday to FRIDAY, 9am to 5 pm", OFFICE),
        ("Mo\N{EN DASH}Fr: 09.00 \N{EN DASH} 17.00", OFFICE),
        ("Mon,Wed 8:30-12; Sat 10-14", [(0, 8.5, 12), (2, 8.5, 12), (5, 10, 14)]),
        ("Tue 9-12, 13-17", [(1, 9, 12), (1, 13, 17)]),
        ("Sun-Mon 22-6", [(6, 22, 30), (0, 22, 30)]),
        ("Fri 10:00-02:00", [(4, 10, 26)]),
        ("Fri 12am-12pm", [(4, 0, 12)]),
        ("always", [(weekday, 0, 24) for weekday in range(7)]),
    ],
)
def test_text_is_parsed_to_shifts(text, expected):
    assert list_shifts(text) == expected


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("", "is not valid"),
        ("Mon-Fri", "is not valid"),
        ("Mon 9-17, Sat", "is not valid"),
        ("Mon 900-1700", "is not valid"),
        ("9-17", "times before any day"),
        ("Mon-Fry 9-17", "'fry' is not a day"),
        ("Mon 9-25", "two different times"),
        ("Mon 9:60-17", "two different times"),
        ("Mon 9-9", "two different times"),
        ("Mon 8:30-5:30", "ambiguous"),
        ("Mon 9-12, 1-5", "'1-5' is ambiguous"),
        ("Mon 1-5pm", "ambiguous"),
    ],
)
def test_invalid_text_is_rejected(text, expected_error):
    with pytest.raises(ValueError, match=expected_error):
        parse_working_hours(text)


def test_room_file_accepts_a_list(tmp_path):
    room = parse_room("working_hours:\n  - Mon 9:00-17:00\n  - Sat 10:00-14:00", tmp_path)

    assert list_shifts(room.working_hours) == [(0, 9, 17), (5, 10, 14)]


def test_empty_key_selects_the_default(tmp_path):
    assert list_shifts(parse_room("working_hours:", tmp_path).working_hours) == OFFICE


def test_room_file_error_quotes_a_time_as_written(tmp_path):
    with pytest.raises(InputError, match=r"working_hours: '9:00' is not valid"):
        parse_room("working_hours: 9:00", tmp_path)
