from dataclasses import replace

import numpy as np
import pytest
from support.common import make_boxes, make_random_xywha

from fisheye_perception.bags import messages
from fisheye_perception.errors import InputError
from fisheye_perception.types import APPEARANCE_BINS, FEATURE_LENGTHS

# Of the definitions in 0.6.0. Another hash means that users' bags no longer deserialize.
BOX_ARRAY_HASH = "RIHS01_b684fdfbea6c3fd817941649e106cde0c5d757b9d2392326ca5821a91f9be259"


def make_message(boxes):
    data = messages.serialize_boxes(1, "camera", boxes)
    return messages.load_typestore().deserialize_cdr(data, messages.BOX_ARRAY_TYPE)


def test_box_definitions_match_existing_bags():
    assert messages.load_typestore().hash_rihs01(messages.BOX_ARRAY_TYPE) == BOX_ARRAY_HASH


def test_missing_message_file_is_named(monkeypatch):
    monkeypatch.setattr(messages, "find_data_file", lambda _: None)
    with pytest.raises(InputError, match=r"msg/RotatedBox\.msg is not installed"):
        messages.load_typestore.__wrapped__()


@pytest.mark.parametrize("feature_names", [(), ("ch",), ("dl",), ("ch", "dl")])
def test_boxes_survive_round_trip(rng, feature_names):
    boxes = replace(
        make_boxes(make_random_xywha(rng, 20), rng.random(20), (640, 480)),
        ids=np.arange(-1, 19),
        appearance=rng.random((20, APPEARANCE_BINS), np.float32),
        features={
            name: rng.random((20, FEATURE_LENGTHS[name]), np.float32) for name in feature_names
        },
    )
    actual = messages.boxes_from_message(make_message(boxes))
    np.testing.assert_equal(vars(actual), vars(boxes.quantize_angles()))


def test_invalid_box_is_accepted_only_on_request():
    message = make_message(make_boxes([[1, 2, 3, 4, 5], [1, 2, 0, 4, 5]]))
    assert len(messages.boxes_from_message(message, allow_invalid=True)) == 2
    with pytest.raises(InputError, match="empty or not finite"):
        messages.boxes_from_message(message)


def test_message_with_only_invalid_boxes_is_always_rejected():
    message = make_message(make_boxes([[np.nan, 2, 3, 4, 5]]))
    with pytest.raises(InputError, match="empty or not finite"):
        messages.boxes_from_message(message, allow_invalid=True)
