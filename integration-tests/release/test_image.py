"""`make check-image`: the image, started with only MODEL_ID and a mounted /data."""

import os
import shutil

import pytest

from containers import container_of
from harness import SMOLLM2, chat_prompt
from serving import MODEL, check_answers

IMAGE = os.environ.get("IMAGE", "shardline:cpu")
ROOT_USER = "0:0"
# The image has no such user, as when a cluster assigns the id.
OTHER_USER = f"{os.getuid() or 4242}:{os.getgid() or 4242}"


@pytest.fixture
def data(tmp_path):
    tmp_path.chmod(0o777)
    return tmp_path


@pytest.mark.parametrize("user", [ROOT_USER, OTHER_USER])
def test_it_streams_from_an_exl2_model_and_exits_0_on_sigterm(data, user):
    shutil.copytree(MODEL, data / "model")
    with (
        container_of(IMAGE, data, user) as container,
        container.serve({"MODEL_ID": "/data/model"}) as client,
    ):
        check_answers(client)
        assert container.is_healthy()
        assert container.terminate() == 0
        assert not container.is_healthy()


def test_a_model_from_the_hub_is_kept_in_the_volume_and_served_from_there(data):
    hub = {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
    hub.pop("HF_HUB_CACHE", None)
    with container_of(IMAGE, data, OTHER_USER) as container:
        container.run("text-generation-server", "download-weights", SMOLLM2, variables=hub)
        (weights,) = data.glob("hub/models--*/snapshots/*/model.safetensors")
        assert weights.stat().st_uid == int(OTHER_USER.partition(":")[0])

        with container.serve({"MODEL_ID": SMOLLM2}) as client:
            question = chat_prompt("What is the capital of France?")
            *_, last = client.stream(question, max_new_tokens=20)
            assert "Paris" in last["generated_text"]
            assert container.terminate() == 0
