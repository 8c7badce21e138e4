import av
import cv2
import pytest
from support.cameras import TEXTURE

from fisheye_perception.io.decoder import VideoImage
from fisheye_perception.io.frame import Frame
from fisheye_perception.io.image_codec import decode_downscaled


@pytest.fixture(params=["yuv420p", "yuvj420p", "nv12"])
def image(request):
    return VideoImage(av.VideoFrame.from_ndarray(TEXTURE, "bgr24").reformat(format=request.param))


def test_downscaled_video_image_matches_the_resized_pixels(image):
    pixels, size = decode_downscaled(image, min_side=40)

    expected = cv2.resize(image.to_bgr(), (64, 48), interpolation=cv2.INTER_AREA)
    assert size == (128, 96)
    grays = [cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY) for bgr in (pixels, expected)]
    assert cv2.absdiff(*grays).mean() < 2


def test_repeated_video_image_is_encoded_once_at_full_size(image):
    frame = Frame(0, "000001.jpg", lambda: image)

    jpeg, size = frame.encode_jpeg()

    assert size == frame.read_size() == (128, 96)
    assert frame.encode_jpeg()[0] is jpeg
