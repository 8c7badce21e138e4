import pytest
from support.common import ROOT_DIRECTORY

from fisheye_perception.config.room import ModelConfig
from fisheye_perception.detection.registry import load_model
from fisheye_perception.errors import InputError

torch = pytest.importorskip("torch", reason="needs the `torch` extra")
pytestmark = pytest.mark.torch


class CodeOnLoad:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return (self.path.touch, ())


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory, checkpoint):
    from onnx import load, save

    directory = tmp_path_factory.mktemp("models")
    torch.save({"model": CodeOnLoad(directory / "marker")}, directory / "code.ckpt")
    torch.save({"model": {"fc.weight": torch.ones(2)}}, directory / "other.pt")
    torch.save({"model": {"backbone.netlist.0.0.weight": torch.ones(2)}}, directory / "shape.pt")
    with checkpoint.open("rb") as file:
        (directory / "truncated.ckpt").write_bytes(file.read(100_000))
    for name in ("page.ckpt", "page.onnx"):
        (directory / name).write_text("<html>Not found</html>")
    foreign = load(ROOT_DIRECTORY / "fisheye_perception/models/compact.onnx")
    foreign.ClearField("metadata_props")
    save(foreign, directory / "foreign.onnx")
    return directory


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("code.ckpt", "could run code"),
        ("other.pt", "not a RAPiD checkpoint"),
        ("shape.pt", "missing or misshapen"),
        ("truncated.ckpt", "is it truncated"),
        ("page.ckpt", "not a PyTorch checkpoint"),
        ("page.onnx", "not a readable ONNX model"),
        ("foreign.onnx", "not a model from this release"),
        ("absent.onnx", "no such file"),
    ],
)
def test_invalid_model_file_is_rejected_without_running_its_code(model_directory, name, cause):
    with pytest.raises(InputError, match=f"^model: .*{name}: .*{cause}"):
        load_model(ModelConfig(model=str(model_directory / name)))
    assert not (model_directory / "marker").exists()


def test_aggregating_checkpoint_requires_aggregation(aggregating_checkpoint):
    with pytest.raises(InputError, match=r"^model: .*fa\.ckpt: .*needs `aggregation`"):
        load_model(ModelConfig(model=str(aggregating_checkpoint)))


def test_aggregation_rejects_a_plain_checkpoint(checkpoint):
    with pytest.raises(InputError, match="plain RAPiD"):
        load_model(ModelConfig(model=str(checkpoint), aggregation="fa"))
