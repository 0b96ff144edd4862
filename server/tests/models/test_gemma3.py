"""Gemma 3's mask for images against transformers."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.gemma3.modeling_gemma3 import create_masks_for_vision_model

from bidirectional_spans import cut_into_spans
from passes import load
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.backends.specs import Batch


@torch.no_grad()
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_an_image_sees_ahead_in_sliding_and_in_full_layers(tmp_path, backend):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "gemma3_text",
        vocab_size=101,
        hidden_size=64,
        intermediate_size=64,
        head_dim=32,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=20,
    )
    theirs = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    theirs.save_pretrained(tmp_path)
    token_ids, image_ids = torch.randint(3, 101, (1, 75)), torch.full((1, 75), -1)
    image_ids[:, 5:60] = 0
    embedded = theirs.get_input_embeddings()(token_ids)
    masks = create_masks_for_vision_model(theirs.config, embedded, None, None, None, image_ids)
    expected = theirs(token_ids, attention_mask=masks).logits[0]
    assert not expected.allclose(theirs(token_ids).logits[0], atol=0.01)

    ours = load(tmp_path, create_backend(BackendOptions(backend, "float32", 1)))
    ours.set_context_length(75)
    spans = cut_into_spans([0, 5, 60, 75], [(5, 60)], list(range(5)))
    batch = Batch(token_ids[0].tolist(), spans, list(range(75)))
    logits = ours.compile(ours.caches.allocate(5), 75, 75)(batch)
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)
