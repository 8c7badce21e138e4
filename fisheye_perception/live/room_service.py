"""A running room's last stage, with its history."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.faults import Fault
from fisheye_perception.history.recorder import HistoryRecorder
from fisheye_perception.pipeline.fusion_stage import FusionStage
from fisheye_perception.types import RoomResult

if TYPE_CHECKING:
    from fisheye_perception.pipeline.pipeline import Pipeline


class RoomService[Stage: "FusionStage | Pipeline"]:
    """Passes a stage's results through the history to `on_result`.

    A `timestamp` is on the clock that stamps frames; the history is in Unix time. Only
    `close_history` may be called from a second thread.
    """

    def __init__(
        self,
        room: RoomConfig,
        stage: Stage,
        on_result: Callable[[RoomResult], None],
        *,
        is_live: bool = True,
    ) -> None:
        self.stage = stage
        self.fusion_stage = stage if isinstance(stage, FusionStage) else stage.fusion_stage
        self._on_result = on_result
        self._history = HistoryRecorder(room) if is_live and room.history else None
        self._history_lock = threading.Lock()

    def publish(self, results: Iterable[RoomResult]) -> None:
        """Publish with the history's line totals, which continue from earlier runs."""
        for result in results:
            occupancy = result.occupancy
            with self._history_lock:
                if self._history:
                    positions = (person.position for person in result.fusion.people)
                    occupancy = self._history.update(time.time(), occupancy, positions)
            self._on_result(replace(result, occupancy=occupancy))

    def start(self, is_paused: bool, timestamp: float) -> None:
        """Publish UNKNOWN, which replaces whatever an earlier run has left."""
        self.set_paused(is_paused, timestamp)
        self.publish([self.fusion_stage.report_unknown(timestamp)])

    def check_timeout(self, now: float, timestamp: float) -> None:
        """Publish and write what is due. Call this periodically, with a steady clock's `now`."""
        self.publish(self.stage.check_timeout(now, timestamp))
        self._call_history(lambda history: history.flush_if_due(time.time()))

    def apply_config(self, room: RoomConfig, timestamp: float) -> None:
        """Apply an edit of the room file."""
        self._call_history(lambda history: history.apply_config(room, time.time()))
        self.publish(self.stage.apply_config(room, timestamp))

    def set_paused(self, is_paused: bool, timestamp: float) -> None:
        """Pause or resume counting."""
        self.publish(self.stage.set_paused(is_paused, timestamp))

    def reset_counts(self, timestamp: float) -> None:
        """Discard all people, and set the line totals to zero."""
        self._call_history(lambda history: history.reset(time.time()))
        self.publish(self.fusion_stage.reset_counts(timestamp))

    def get_history_faults(self) -> list[Fault]:
        """Return why the history is not being saved as configured."""
        return history.get_faults() if (history := self._history) else []

    def close(self, timestamp: float) -> None:
        """Publish the pending results and then UNKNOWN, so that no count outlives the room."""
        try:
            self.publish(self.stage.flush())
            self.publish([self.fusion_stage.report_unknown(timestamp)])
        finally:
            self.close_history()

    def close_history(self) -> None:
        """Write the pending rows and totals. Later results are not recorded."""
        with self._history_lock:
            history, self._history = self._history, None
            if history:
                history.close(time.time())

    def _call_history(self, function: Callable[[HistoryRecorder], None]) -> None:
        with self._history_lock:
            if self._history:
                function(self._history)
