"""The vision tower lets a waiting step run between two of its layers."""

import threading
import time

import torch

from text_generation_server.service.compute_lock import ComputeLock


def test_a_step_runs_between_layers_and_on_the_usual_threads():
    lock, usual, seen = ComputeLock(), torch.get_num_threads(), []

    def step():
        with lock:
            seen.append(("step", torch.get_num_threads()))

    with lock.in_turns(usual + 1) as give_way:
        (stepping := threading.Thread(target=step)).start()
        stepping.join(timeout=0.1)
        assert seen == []
        for _ in range(8):  # A pause is as long as the layer, so a busy machine may miss one.
            time.sleep(0.05)
            give_way()
        seen.append(("layer", torch.get_num_threads()))
    stepping.join()
    assert seen == [("step", usual), ("layer", usual + 1)]
    assert torch.get_num_threads() == usual
