import pytest

from fisheye_perception.config.namespaces import normalize_namespace, qualify_path
from fisheye_perception.errors import InputError


@pytest.mark.parametrize(
    ("namespace", "expected"), [("", ""), ("/", ""), ("east", "/east"), ("/a/b_2/", "/a/b_2")]
)
def test_namespace_is_normalized(namespace, expected):
    assert normalize_namespace(namespace) == expected


@pytest.mark.parametrize("namespace", ["2nd", "a//b", "../a", "a-b", "café", "~", "a\n"])
def test_invalid_namespace_is_rejected(namespace):
    with pytest.raises(InputError, match="the namespace is"):
        normalize_namespace(namespace)


@pytest.mark.parametrize(
    ("path", "namespace", "expected"),
    [("/x/h.db", "", "/x/h.db"), ("/x/h.db", "/a/b", "/x/h.a.b.db"), ("/x.y/h", "/a", "/x.y/h.a")],
)
def test_path_gains_the_namespace(path, namespace, expected):
    assert qualify_path(path, namespace) == expected
