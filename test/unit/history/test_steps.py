from contextlib import closing

from support.histories import START_TIME, create_recorder, write_samples

from fisheye_perception.history.database import HistoryReader
from fisheye_perception.history.steps import Step, read_room_steps
from fisheye_perception.types import Status


def test_steps_have_unknown_and_degraded_seconds_except_after_the_written_time(path):
    recorder = create_recorder(path)
    write_samples(recorder, 0, 130, count=2)
    write_samples(recorder, 140, 20, count=2, status=Status.DEGRADED)
    write_samples(recorder, 170, 100, count=2)

    with closing(HistoryReader(path)) as reader:
        steps = read_room_steps(reader, START_TIME, START_TIME + 480, 120, START_TIME + 265)

    assert steps == [
        Step(START_TIME, 2, 2, 0, 0),
        Step(START_TIME + 120, 2, 2, 20, 20),
        Step(START_TIME + 240, 2, 2, 0, 0),
    ]
