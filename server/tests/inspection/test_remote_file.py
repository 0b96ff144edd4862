"""`inspect` reads the layers of a file on the Hub from several threads."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import torch
from safetensors.torch import save

from stand_in_hub import MODEL, commit_of, serving_hub
from text_generation_server.checkpoint.hub.remote import RemoteFile

NUM_THREADS = 8


def test_ranges_that_arrive_together_each_land_in_their_own_place(tmp_path, monkeypatch):
    tensors = {str(number): torch.full([4], number + 1) for number in range(NUM_THREADS * 200)}
    data, together = save(tensors), Barrier(NUM_THREADS)

    def arrive_together(start, stop):
        together.wait()
        return data[start:stop]

    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.branches["main"] = {"model.safetensors": data}
        file = RemoteFile(MODEL, commit_of("main"), "model.safetensors", len(data))
    monkeypatch.setattr(file._reader, "_request", arrive_together)
    with ThreadPoolExecutor(NUM_THREADS) as pool:
        loaded = list(pool.map(file.load, tensors))
    assert torch.equal(torch.stack(loaded), torch.stack(list(tensors.values())))
