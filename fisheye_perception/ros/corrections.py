"""Both ends of each camera's `edit_corrections` service."""

from collections.abc import Callable

import numpy as np

from fisheye_perception.bags.topics import get_topic_name
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.detection.correction_requests import (
    CorrectionAction,
    CorrectionClient,
    CorrectionList,
    CorrectionRequest,
    CorrectionState,
)
from fisheye_perception.errors import InputError
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.srv import EditCorrections

SERVICE_NAME = "edit_corrections"  # relative to /<room>/<camera>/
TIMEOUT_SECONDS = 5.0  # the detector answers between two frames

type CorrectionHandler = Callable[[CorrectionRequest, float], CorrectionList]


def create_correction_service(
    node: BaseNode, room: RoomConfig, camera_name: str, edit_corrections: CorrectionHandler
) -> None:
    """Serve the camera's `DetectionStage.edit_corrections`."""

    def on_request(
        message: EditCorrections.Request, _: EditCorrections.Response
    ) -> EditCorrections.Response:
        try:
            result = edit_corrections(_request_from_message(message), node.get_steady_time())
        except InputError as error:
            return EditCorrections.Response(success=False, message=str(error))
        return _result_to_message(result)

    node.create_service(
        EditCorrections, get_topic_name(room, camera_name, SERVICE_NAME), on_request
    )


def create_correction_client(node: BaseNode, room: RoomConfig) -> CorrectionClient:
    """Return a client that blocks, and so is for threads other than the node's executor."""
    clients = {
        name: node.create_client(EditCorrections, get_topic_name(room, name, SERVICE_NAME))
        for name in room.image_cameras
    }

    def send_request(camera_name: str, request: CorrectionRequest) -> CorrectionList:
        client = clients.get(camera_name)
        if not (client and client.service_is_ready()):
            hint = "; on another machine, it needs `share_pictures:=true`" if room.hosts else ""
            raise InputError(f"its detector is not running, or is unreachable{hint}")
        message = EditCorrections.Request(
            action=int(request.action), box=list(map(float, request.xywha)), ids=list(request.ids)
        )
        if (response := client.call(message, TIMEOUT_SECONDS)) is None:
            raise InputError(f"its detector did not answer within {TIMEOUT_SECONDS:g} s")
        return _result_from_message(response)

    return send_request


def _request_from_message(message: EditCorrections.Request) -> CorrectionRequest:
    if message.action > max(CorrectionAction):
        raise InputError(f"`action` is {message.action}; expected 0 to {max(CorrectionAction)}")
    action = CorrectionAction(message.action)
    return CorrectionRequest(action, tuple(map(float, message.box)), tuple(message.ids))


def _result_to_message(result: CorrectionList) -> EditCorrections.Response:
    states = result.corrections
    return EditCorrections.Response(
        success=True,
        message=result.file_error,
        ids=[state.id for state in states],
        timestamps=[state.timestamp for state in states],
        boxes=[value for state in states for value in state.xywha],
        is_active=[state.is_active for state in states],
    )


def _result_from_message(message: EditCorrections.Response) -> CorrectionList:
    if not message.success:
        raise InputError(message.message)
    boxes = map(tuple, np.reshape(message.boxes, (-1, 5)).tolist())
    states = map(CorrectionState, message.ids, message.timestamps, boxes, message.is_active)
    return CorrectionList(list(states), message.message)
