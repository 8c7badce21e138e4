"""Subscriptions to a camera's images and to a room's occupancy."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, Protocol

from rclpy.clock import Clock, ClockType
from rclpy.event_handler import SubscriptionEventCallbacks
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription
from sensor_msgs.msg import CompressedImage, Image

from fisheye_perception.bags.messages import COMPRESSED_IMAGE_TYPE, RAW_IMAGE_TYPE
from fisheye_perception.bags.topics import get_topic_name
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.errors import InputError
from fisheye_perception.live.occupancy import OccupancyMonitor
from fisheye_perception.msg import Activity, DeskOccupancy
from fisheye_perception.ros.conversions import occupancy_from_desks_message, occupancy_from_message
from fisheye_perception.ros.nodes.base import WATCHDOG_INTERVAL_SECONDS, BaseNode
from fisheye_perception.ros.qos import LATCHED
from fisheye_perception.timing import Watchdog
from fisheye_perception.types import Occupancy

POLL_INTERVAL_SECONDS = 0.5
RELIABILITIES = ("auto", "reliable", "best_effort")
IMAGE_TYPES = {RAW_IMAGE_TYPE: Image, COMPRESSED_IMAGE_TYPE: CompressedImage}


class MatchingSubscriber(Protocol):
    """A subscriber whose QoS depends on its topic's publishers."""

    def match_publishers(self) -> None:
        """Adapt the subscription to the current publishers."""


class ImageSubscriber:
    """Subscribes with the message type and the reliability of the topic's current publishers.

    It receives nothing until it is passed to `poll_publishers`.
    """

    def __init__(
        self,
        node: Node,
        topic: str,
        callback: Callable[[Any], None],
        reliability: str = "auto",
        depth: int = 1,
        *,
        message_types: Mapping[str, type] = IMAGE_TYPES,
    ) -> None:
        if reliability not in RELIABILITIES:
            raise InputError(f"{topic}: reliability is {reliability!r}; expected {RELIABILITIES}")
        self._node = node
        self._topic = topic
        self._callback = callback
        self._reliability = reliability
        self._depth = depth
        self._message_types = message_types
        self._subscription: Subscription | None = None
        self._signature: tuple[str, bool] | None = None  # the type, and whether it is reliable

    def diagnose_timeout(self) -> str:
        """Return the likely reason that no image arrives."""
        types = {info.topic_type for info in self._node.get_publishers_info_by_topic(self._topic)}
        if not types:
            return (
                f"{self._topic} has no publisher: check the name and ROS_DOMAIN_ID, and that its "
                "driver runs; a driver on another host needs share_pictures:=true"
            )
        has_images = self._message_types is IMAGE_TYPES
        if types.isdisjoint(self._message_types):
            expected = "an image" if has_images else " or ".join(self._message_types)
            return f"{self._topic} has the type {', '.join(sorted(types))}; expected {expected}"
        if not has_images:
            cause = "its detector must publish for every image, also without people"
            return f"no messages on {self._topic}: {cause}"
        causes = "its camera is down, or slower than `rate`"
        if self._signature and not self._signature[1]:
            causes += (
                "; or its best-effort images overflow the socket buffer: make the driver "
                "reliable, or run `sudo sysctl net.core.rmem_max=16777216`"
            )
        return f"no messages on {self._topic}: {causes}"

    def match_publishers(self) -> None:
        """Subscribe, or subscribe again if the publishers have changed."""
        publishers = self._node.get_publishers_info_by_topic(self._topic)
        publishers = [info for info in publishers if info.topic_type in self._message_types]
        if not publishers:
            return
        # Best effort matches any publisher, but loses a large image with any of its fragments.
        is_reliable = self._reliability == "reliable"
        if self._reliability == "auto":
            policies = {info.qos_profile.reliability for info in publishers}
            is_reliable = policies == {ReliabilityPolicy.RELIABLE}
        if (signature := (publishers[0].topic_type, is_reliable)) == self._signature:
            return
        if self._subscription:
            self._node.destroy_subscription(self._subscription)
        self._signature = signature
        policy = ReliabilityPolicy.RELIABLE if is_reliable else ReliabilityPolicy.BEST_EFFORT
        qos = QoSProfile(depth=self._depth, reliability=policy)
        # Event handlers slow down each wait, and only a forced policy can be incompatible.
        events = SubscriptionEventCallbacks(use_default_callbacks=self._reliability == "reliable")
        self._subscription = self._node.create_subscription(
            self._message_types[signature[0]],
            self._topic,
            self._callback,
            qos,
            event_callbacks=events,
        )


def poll_publishers(node: Node, subscribers: Collection[MatchingSubscriber]) -> None:
    """Match the subscribers periodically. They share a timer, since each wait polls every timer."""

    def match_publishers() -> None:
        for subscriber in subscribers:
            subscriber.match_publishers()

    if subscribers:
        clock = Clock(clock_type=ClockType.STEADY_TIME)
        node.create_timer(POLL_INTERVAL_SECONDS, match_publishers, clock=clock)


class OccupancySubscriber(OccupancyMonitor):
    """Follows a room's `activity` topic, or while it has desks its `desks` topic.

    A `desks` message contains the `activity` of its instant, so the two never differ in stamp.
    """

    def __init__(
        self,
        node: BaseNode,
        room: RoomConfig,
        on_change: Callable[[Occupancy], None] = lambda _: None,
    ) -> None:
        super().__init__(room, node.get_ros_time(), on_change)
        self._node = node
        self._desk_watchdog = Watchdog(self.timeout)
        subscribe = node.create_overridable_subscription
        subscribe(Activity, get_topic_name(room, "activity"), self._on_activity, LATCHED)
        subscribe(DeskOccupancy, get_topic_name(room, "desks"), self._on_desks, LATCHED)
        node.create_steady_timer(WATCHDOG_INTERVAL_SECONDS, self._check_timeout)

    def _on_activity(self, message: Activity) -> None:
        now = self._node.get_steady_time()
        if self._desk_watchdog.is_expired(now):
            # The desks remain listed, or an output would remove their entities.
            desks = self.occupancy.as_unknown(0.0).desks
            self._node.handled_count += 1
            self.update(replace(occupancy_from_message(message), desks=desks), now)

    def _on_desks(self, message: DeskOccupancy) -> None:
        now = self._node.get_steady_time()
        self._desk_watchdog = Watchdog(self.timeout)
        if message.names:
            self._desk_watchdog.reset(now)
            self._node.handled_count += 1
            self.update(occupancy_from_desks_message(message), now)
        elif self.occupancy.desks:  # an empty message is sent once, so its `activity` can be old
            self.occupancy = replace(self.occupancy, desks=())
            self._on_change(self.occupancy)

    def _check_timeout(self) -> None:
        self.check_timeout(self._node.get_steady_time(), self._node.get_ros_time())
