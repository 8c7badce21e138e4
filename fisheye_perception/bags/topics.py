"""The topic and frame names of a room, and the matching of a bag's topics to its cameras."""

import re
from collections.abc import Iterable
from itertools import product

from fisheye_perception.bags.messages import BOX_ARRAY_TYPE, FAULTS_TYPE, IMAGE_TYPES
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.errors import InputError

TOPIC_HINT = "Choose with --topic CAMERA=/TOPIC (in a launch, topics:=CAMERA=/TOPIC)"
# Topics computed from a camera's images or detections, which cannot replace them.
_DERIVED_TOPIC = re.compile(
    r"/((debug|detection_image)(/compressed)?|compressedDepth|zstd|tracks|counted_boxes)$"
)


def get_topic_name(room: RoomConfig, *parts: str) -> str:
    """Return the absolute name of a room's topic or service.

    ROS expands remapping rules before it matches them, so relative rules apply to this name too.
    """
    if room.is_standalone:  # the node's namespace stands for the room's and the camera's
        return "/".join([room.namespace, *(part for part in parts if part not in room.cameras)])
    return "/".join([room.namespace, room.name, *parts])


def resolve_topic_name(room: RoomConfig, topic: str) -> str:
    """Return the absolute name of a topic that the room file gives."""
    return _expand_name(room.namespace, topic)


def get_image_topic(room: RoomConfig, camera_name: str) -> str:
    """Return the camera's `topic`, or else the topic of this package's driver."""
    if topic := room.cameras[camera_name].topic:
        return resolve_topic_name(room, topic)
    return get_topic_name(room, camera_name, "image_raw/compressed")


def get_fault_topic(box_topic: str) -> str:
    """Return the topic of the faults that accompany a camera's `detections` or `tracks`."""
    return f"{box_topic.rpartition('/')[0]}/faults"


def get_optical_frame(room: RoomConfig, camera_name: str) -> str:
    """Return the TF frame of a camera's images. The floor's frame is the room's name."""
    return f"{room.name}_{camera_name}_optical"


def match_camera_topics(
    message_types: dict[str, str], room: RoomConfig, overrides: Iterable[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the topic of each camera that has one, and the subset that was guessed.

    `message_types` maps the bag's topics to their types. `overrides` are CAMERA=/TOPIC.
    """
    supported_types = (*IMAGE_TYPES, BOX_ARRAY_TYPE)
    usable = {topic: name for topic, name in message_types.items() if name in supported_types}
    namespaces = _find_namespaces(usable, room)
    namespace = namespaces[0] if len(namespaces) == 1 else room.namespace
    chosen_topics = _parse_overrides(overrides, room)
    topics = _match_configured_topics(usable, room, namespace) | chosen_topics
    _check_external_detections(message_types, room, topics)
    if not usable:
        raise InputError(
            f"has no images or boxes; its topics: {', '.join(message_types) or 'none'}"
        )
    listing = f"its topics of images or boxes: {', '.join(sorted(usable))}"
    is_ambiguous = bool(namespaces) and namespace not in namespaces
    if is_ambiguous and not chosen_topics and len(topics) < len(room.cameras):
        names = ", ".join(name or "/" for name in namespaces)
        raise InputError(f"has {room.name} under each of the namespaces {names}. {TOPIC_HINT}")
    if missing := [topic for topic in topics.values() if topic not in usable]:
        raise InputError(f"has nothing to count on {missing[0]}; {listing}")
    guesses = {}
    # In a bag of this room, the remaining topics belong to other rooms, whatever their names.
    if not any(topic.startswith(f"{namespace}/{room.name}/") for topic in topics.values()):
        unused = {topic: name for topic, name in usable.items() if topic not in topics.values()}
        for name in room.cameras:
            if name not in topics and (topic := _guess_topic(unused, name, room)):
                topics[name] = guesses[name] = topic
    if not topics:
        names = " or ".join(room.cameras)
        raise InputError(f"no topic is known to be {names}. {TOPIC_HINT}; {listing}")
    return {name: topics[name] for name in room.cameras if name in topics}, guesses


def match_fault_topics(message_types: dict[str, str], topics: dict[str, str]) -> dict[str, str]:
    """Return the fault topic of each camera whose entry in `topics` holds boxes, if it has one."""
    return {
        name: get_fault_topic(topic)
        for name, topic in topics.items()
        if message_types[topic] == BOX_ARRAY_TYPE
        and message_types.get(get_fault_topic(topic)) == FAULTS_TYPE
    }


def list_unused_topics(message_types: dict[str, str], used_topics: Iterable[str]) -> list[str]:
    """Return the image topics that no camera uses, in either the raw or the compressed form."""
    used = set(map(_get_base_topic, used_topics))
    images = (topic for topic, name in message_types.items() if name in IMAGE_TYPES)
    unused = (topic for topic in images if _get_base_topic(topic) not in used)
    return [topic for topic in unused if not _DERIVED_TOPIC.search(topic)]


def _check_external_detections(
    bag_topics: Iterable[str], room: RoomConfig, matches: dict[str, str]
) -> None:
    """Refuse another detector's own topic, which a camera's `detections` key has not filtered."""
    for (name, camera), topic in product(room.cameras.items(), bag_topics):
        suffix = camera.detections and f"/{camera.detections.topic.removeprefix('/')}"
        if suffix and topic.endswith(suffix) and matches.get(name, topic) == topic:
            raise InputError(
                f"cameras.{name}.detections: {topic} cannot be replayed; launch the room with "
                "use_sim_time:=true, and use `ros2 bag play --clock`"
            )


def _expand_name(namespace: str, topic: str) -> str:
    return topic if topic.startswith("/") else f"{namespace}/{topic}"


def _parse_overrides(overrides: Iterable[str], room: RoomConfig) -> dict[str, str]:
    topics = {}
    for override in overrides:
        name, separator, topic = (part.strip() for part in override.rpartition("="))
        if not separator and len(room.cameras) == 1:
            (name,) = room.cameras
        if name not in room.cameras:
            names = ", ".join(room.cameras)
            raise InputError(f"{override}: expected CAMERA=/TOPIC, with CAMERA one of {names}")
        if name in topics:
            raise InputError(f"{name} is given two topics")
        topics[name] = f"/{topic.strip('/')}"
    return topics


def _list_configured_topics(room: RoomConfig, camera_name: str) -> list[str]:
    """Return a camera's possible topics, best first, as absolute or relative names."""
    topic = room.cameras[camera_name].topic
    suffixes = ("image_raw/compressed", "image_raw", "detections")
    own_topics = [f"{room.name}/{camera_name}/{suffix}" for suffix in suffixes]
    return [topic, f"{topic}/compressed", *own_topics] if topic else own_topics


def _find_namespaces(topics: Iterable[str], room: RoomConfig) -> list[str]:
    """Return the namespaces in which one of the room's relative names is among `topics`."""
    suffixes = [
        f"/{topic}" for name in room.cameras for topic in _list_configured_topics(room, name)
    ]
    pairs = product(topics, suffixes)
    return sorted({topic.removesuffix(suffix) for topic, suffix in pairs if topic.endswith(suffix)})


def _match_configured_topics(
    message_types: dict[str, str], room: RoomConfig, namespace: str
) -> dict[str, str]:
    topics: dict[str, str] = {}
    for name in room.cameras:
        candidates = (_expand_name(namespace, t) for t in _list_configured_topics(room, name))
        for topic in filter(message_types.__contains__, candidates):
            topics.setdefault(name, topic)
    return topics


def _guess_topic(message_types: dict[str, str], camera_name: str, room: RoomConfig) -> str | None:
    """Prefer images to boxes, and compressed to raw images. Raise InputError if ambiguous."""
    candidates = [topic for topic in sorted(message_types) if not _DERIVED_TOPIC.search(topic)]
    topics = [topic for topic in candidates if _find_camera_names(topic, room) == [camera_name]]
    if not topics and len(room.cameras) == 1:
        topics = candidates
    topics = [topic for topic in topics if message_types[topic] in IMAGE_TYPES] or topics
    topics = list({_get_base_topic(topic): topic for topic in topics}.values())
    if len(topics) > 1:
        raise InputError(f"{camera_name} could be any of {', '.join(topics)}. {TOPIC_HINT}")
    return topics[0] if topics else None


def _find_camera_names(topic: str, room: RoomConfig) -> list[str]:
    """`/front_cam/image` contains `front`, but `/camera_10` does not contain `camera_1`."""
    for delimiter in ("/", "[/_]"):
        pattern = f"(?i){delimiter}{{}}({delimiter}|$)"
        if names := [name for name in room.cameras if re.search(pattern.format(name), topic)]:
            return names
    return []


def _get_base_topic(topic: str) -> str:
    return topic.removesuffix("/compressed")
