"""The node that serves a room's dashboard."""

from typing import Any

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription

from fisheye_perception.bags.topics import get_topic_name
from fisheye_perception.config.outputs import DashboardConfig
from fisheye_perception.dashboard.app import DashboardApp
from fisheye_perception.dashboard.state import Topic, TopicCache
from fisheye_perception.errors import InputError
from fisheye_perception.live.dashboard import DashboardListener, get_session_token
from fisheye_perception.ros import diagnostics
from fisheye_perception.ros.corrections import create_correction_client
from fisheye_perception.ros.dashboard_topics import subscribe_to_view_topic
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.ros.process import run_node
from fisheye_perception.ros.room_context import RoomContext
from fisheye_perception.ros.subscribers import OccupancySubscriber

POLL_INTERVAL_SECONDS = 1.0
DIAGNOSTICS_QUEUE_DEPTH = 200


class DashboardNode(BaseNode):
    """Subscribes to topics only while a page requests them, and retries a port that is in use."""

    def __init__(self, **node_options: Any) -> None:  # noqa: ANN401
        super().__init__("dashboard", **node_options)
        context = RoomContext(self)
        self._room = context.config
        config = self._room.dashboard or DashboardConfig()
        port = self.declare_read_only_parameter("port", config.port, "The HTTP port.")
        if not 0 < port < 2**16:
            raise InputError(f"parameter `port` is {port}; expected 1 to 65535")
        self._topic_subscriptions: dict[Topic, Subscription] = {}
        self._cache = TopicCache(self.create_guard_condition(self._update_subscriptions).trigger)
        subscriber = OccupancySubscriber(
            self,
            self._room,
            lambda occupancy: self._app.recent_counts.record_count(occupancy),
        )
        session_token = get_session_token(config)
        self._app = DashboardApp(
            context.path,
            lambda: subscriber.occupancy,
            self._cache,
            self._room.name,
            session_token,
            self.get_namespace(),
            create_correction_client(self, self._room),
        )
        logger = self.get_logger()
        listener = DashboardListener(
            self._app, config, port, session_token, logger.info, logger.warning
        )
        self.fault_sources.append(listener.get_faults)
        self.exit_stack.callback(listener.close)
        listener.ensure_listening()
        self.create_steady_timer(POLL_INTERVAL_SECONDS, listener.ensure_listening)
        self.create_steady_timer(POLL_INTERVAL_SECONDS, self._update_subscriptions)

    def _update_subscriptions(self) -> None:
        requested_topics = self._cache.expire_topics()
        for topic in self._topic_subscriptions.keys() - requested_topics:
            self.destroy_subscription(self._topic_subscriptions.pop(topic))
        for topic in requested_topics - self._topic_subscriptions.keys():
            self._topic_subscriptions[topic] = self._subscribe_to_topic(topic)

    def _subscribe_to_topic(self, topic: Topic) -> Subscription:
        if topic[0] != "diagnostics":
            return subscribe_to_view_topic(self, self._room, self._cache, topic)
        qos = QoSProfile(depth=DIAGNOSTICS_QUEUE_DEPTH, reliability=ReliabilityPolicy.BEST_EFFORT)
        return self.create_subscription(DiagnosticArray, diagnostics.TOPIC, self._on_status, qos)

    def _on_status(self, message: DiagnosticArray) -> None:
        prefix = get_topic_name(self._room, "")
        for status in message.status:
            if status.name.startswith(prefix):
                faults = diagnostics.faults_from_status(status)
                self._cache.store_value(
                    ("diagnostics", ""), faults, status.name.removeprefix(prefix)
                )


def main() -> None:
    """Run the node."""
    run_node(DashboardNode)
