"""The readers of a running room's `source` cameras."""

from collections.abc import Callable, Mapping

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.secrets import redact_url
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.io.frame import Frame
from fisheye_perception.io.frame_reader import FrameReader, PlaybackSchedule
from fisheye_perception.io.sources import Source

NO_FRAMES_MESSAGE = "the source gives no frames"


class CameraReaders:
    """Reads each source on a thread, which calls `on_frame`. It starts paused."""

    def __init__(
        self,
        room: RoomConfig,
        sources: Mapping[str, Source],
        schedule: PlaybackSchedule,
        on_frame: Callable[[], None],
    ) -> None:
        self._room = room
        self._sources = sources
        self._schedule = schedule
        self._on_frame = on_frame
        self._readers: dict[str, FrameReader] = {}

    def set_paused(self, is_paused: bool) -> None:
        """Stop or restart reading. A paused room holds no connection or device."""
        self.stop()
        if not is_paused:
            self._readers = {
                name: FrameReader(source, self._room.rate, self._schedule, self._on_frame)
                for name, source in self._sources.items()
            }

    def stop(self) -> None:
        """Stop reading. `on_frame` is not called after this returns."""
        for reader in self._readers.values():
            reader.stop()
        self._readers = {}

    def pop_frames(self) -> list[tuple[str, Frame]]:
        """Remove and return the newest frame of each camera that has one."""
        frames = ((name, reader.pop_frame()) for name, reader in self._readers.items())
        return [(name, frame) for name, frame in frames if frame]

    def get_faults(self) -> list[Fault]:
        """Return why sources give no frames, with addresses and paths only in `detail`."""
        faults = []
        for name, reader in self._readers.items():
            if detail := reader.error_message:
                message = NO_FRAMES_MESSAGE
                address = redact_url(self._room.cameras[name].source or "")
                if detail.startswith(f"{address}: "):
                    message += detail.removeprefix(address)
                    detail = f"the source is {address}"
                faults.append(Fault(FaultCode.SOURCE_ERROR, message, name, detail))
        return faults
