import pytest
from support.common import save_random_rapid


@pytest.fixture(scope="session")
def aggregating_checkpoint(tmp_path_factory):
    return save_random_rapid(tmp_path_factory.mktemp("fa") / "fa.ckpt", aggregating=True)
