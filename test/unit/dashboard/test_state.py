from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from fisheye_perception.dashboard.state import (
    DIAGNOSTICS_TIMEOUT_SECONDS,
    LIVE_RANGE_SECONDS,
    SUBSCRIPTION_TIMEOUT_SECONDS,
    RecentCounts,
    TopicCache,
    TopicSnapshot,
    get_camera_health,
    list_fault_messages,
)
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.types import Occupancy, Status

TOPIC = ("people", "")
UNKNOWN = Occupancy(0.0)
LIVE = Occupancy(0.0, Status.DEGRADED, 3, ("camera_1",))
INPUT_TIMEOUT = Fault(FaultCode.INPUT_TIMEOUT, "timeout", "camera_1")
IMAGE_FROZEN = Fault(FaultCode.IMAGE_FROZEN, "frozen", "camera_1", "detail")


@pytest.fixture
def clock():
    return SimpleNamespace(now=1000.0)


def make_diagnostics(faults_by_node):
    return TopicSnapshot(faults_by_node, subscription_age=DIAGNOSTICS_TIMEOUT_SECONDS + 1)


def test_topic_cache_notifies_once_for_a_new_topic():
    on_new_topic = Mock()
    cache = TopicCache(on_new_topic)

    cache.request_topic(TOPIC, max_age=1)
    cache.request_topic(TOPIC, max_age=1)

    on_new_topic.assert_called_once_with()


def test_topic_cache_omits_values_older_than_max_age(clock):
    cache = TopicCache(Mock(), lambda: clock.now)
    cache.request_topic(TOPIC, max_age=1)
    cache.store_value(TOPIC, "stale", key="a")
    clock.now += 2
    cache.store_value(TOPIC, "current", key="b")

    assert cache.request_topic(TOPIC, max_age=1) == TopicSnapshot({"b": "current"}, 2)


def test_topic_cache_deletes_a_topic_that_is_no_longer_requested(clock):
    cache = TopicCache(Mock(), lambda: clock.now)
    cache.request_topic(TOPIC, max_age=1)
    cache.store_value(TOPIC, "value")
    assert cache.expire_topics() == {TOPIC}

    clock.now += SUBSCRIPTION_TIMEOUT_SECONDS
    assert cache.expire_topics() == set()
    cache.store_value(TOPIC, "late value")
    assert cache.request_topic(TOPIC, max_age=60) == TopicSnapshot({}, 0)


@pytest.mark.parametrize(
    ("occupancy", "faults_by_node", "expected_state", "expected_reason"),
    [
        (LIVE, {"camera_1/tracker": []}, "live", ""),
        (LIVE, {"detector": [IMAGE_FROZEN]}, "warning", "frozen"),
        (LIVE, {"detector": [replace(IMAGE_FROZEN, camera="camera_2")]}, "live", ""),
        (LIVE, {"camera_1/detector": [Fault(FaultCode.CONFIG_INVALID, "invalid")]}, "live", ""),
        (UNKNOWN, {"pipeline": [INPUT_TIMEOUT, IMAGE_FROZEN]}, "down", "frozen"),
        (UNKNOWN, {"player": [IMAGE_FROZEN]}, "down", "frozen"),
        (UNKNOWN, {"pipeline": []}, "unknown", ""),
        (replace(UNKNOWN, paused=True), {"pipeline": [INPUT_TIMEOUT]}, "paused", ""),
        (UNKNOWN, {"fusion": []}, "down", "its nodes are not running, or are unreachable"),
    ],
)
def test_camera_health_selects_faults_by_code_and_camera(
    demo_room, occupancy, faults_by_node, expected_state, expected_reason
):
    health = get_camera_health(demo_room, "camera_1", occupancy, make_diagnostics(faults_by_node))

    assert health == {"state": expected_state, "reason": expected_reason}


@pytest.mark.parametrize(
    "code", sorted(set(FaultCode) - {FaultCode.OVER_CAPACITY, FaultCode.PAUSED})
)
def test_every_fault_of_a_camera_is_shown(demo_room, code):
    diagnostics = make_diagnostics({"pipeline": [Fault(code, "the cause", "camera_1")]})

    health = get_camera_health(demo_room, "camera_1", LIVE, diagnostics)

    assert "the cause" in str([health, list_fault_messages(LIVE, diagnostics, None)])


def test_camera_health_lists_independent_faults(demo_room):
    codes = (FaultCode.POSE_DRIFT, FaultCode.VIEW_OBSCURED)
    diagnostics = make_diagnostics({"detector": [Fault(code, code, "camera_1") for code in codes]})

    health = get_camera_health(demo_room, "camera_1", LIVE, diagnostics)

    assert health == {"state": "warning", "reason": "pose_drift; view_obscured"}


def test_camera_health_prefers_the_upstream_node(demo_room):
    tracker_fault = replace(INPUT_TIMEOUT, message="downstream")
    faults_by_node = {"camera_1/tracker": [tracker_fault], "detector": [INPUT_TIMEOUT]}

    health = get_camera_health(demo_room, "camera_1", UNKNOWN, make_diagnostics(faults_by_node))

    assert health["reason"] == INPUT_TIMEOUT.message


@pytest.mark.parametrize("node_name", ["fusion", "pipeline", "player"])
def test_fault_messages_merge_duplicates_and_omit_what_is_shown_elsewhere(node_name):
    config_fault = Fault(FaultCode.CONFIG_INVALID, "invalid", detail="token: hunter2")
    faults = [
        Fault(FaultCode.CAMERA_MISSING, "missing", "camera_2"),
        Fault(FaultCode.CAMERA_MISSING, "missing", "camera_3"),
        Fault(FaultCode.OVER_CAPACITY, "full"),
        Fault(FaultCode.PAUSED, "paused"),
        IMAGE_FROZEN,
        config_fault,
    ]

    messages = list_fault_messages(LIVE, make_diagnostics({node_name: faults}), config_fault)

    assert messages == ["`camera_2, camera_3`: missing", "invalid"]


def test_fault_messages_report_a_silent_fusion_only_after_the_timeout():
    assert list_fault_messages(UNKNOWN, TopicSnapshot({}, subscription_age=1), None) == []

    [message] = list_fault_messages(UNKNOWN, make_diagnostics({}), None)
    assert "fusion node is not running" in message


def test_recent_counts_repeat_the_last_count_and_omit_unknown_time(clock):
    recent_counts = RecentCounts(lambda: clock.now)
    for count in (None, 7, None):
        recent_counts.record_count(replace(LIVE, count=count) if count else UNKNOWN)
        clock.now += 2

    assert recent_counts.get_series().samples == [(1002, 7, 7), (1003, 7, 7)]
    assert recent_counts.get_series().marks == [(1002, 0, 1), (1003, 0, 1)]


def test_recent_counts_are_limited_to_the_live_range(clock):
    recent_counts = RecentCounts(lambda: clock.now)
    recent_counts.record_count(LIVE)
    clock.now += 10**9

    series = recent_counts.get_series()

    assert len(series.samples) == series.end - series.start == LIVE_RANGE_SECONDS
