"""Gemma3's repositories with a vision tower, as transformers writes them."""

import pytest
import torch
from transformers import Gemma3Config, Gemma3ForConditionalGeneration, Gemma3TextConfig

from text_generation_server.checkpoint import Checkpoint, Config, multimodal
from text_generation_server.models import describe

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}


@pytest.mark.parametrize("original_names", [True, False])
def test_only_the_language_model_is_seen(original_names, tmp_path):
    config = Gemma3Config(
        text_config=SIZES | {"vocab_size": 50, "head_dim": 8, "tie_word_embeddings": False},
        vision_config=SIZES | {"num_attention_heads": 2, "image_size": 32},
        mm_tokens_per_image=4,
        tie_word_embeddings=False,
    )
    model = Gemma3ForConditionalGeneration(config)
    model.save_pretrained(tmp_path, save_original_format=original_names)
    checkpoint = Checkpoint.open(str(tmp_path))

    assert checkpoint.is_multimodal
    assert checkpoint.config.model_type == "gemma3_text"
    assert checkpoint.config.integer("vocab_size") == 50
    expected = model.model.language_model.state_dict(prefix="model.")
    for name, tensor in (expected | {"lm_head.weight": model.lm_head.weight}).items():
        assert torch.equal(checkpoint.tensor(name, tensor.shape), tensor)
    checkpoint.check_all_read()


def test_the_text_config_gets_its_default_sizes_and_the_outer_quantization():
    outer = {"model_type": "gemma3", "text_config": {}, "quantization_config": {"bits": 4}}
    config = multimodal.text_config(Config(outer))
    assert config.values == {
        "model_type": "gemma3_text",
        "architectures": ["Gemma3ForCausalLM"],
        "quantization_config": {"bits": 4},
    }
    decoder, theirs = describe(config), Gemma3TextConfig()
    table, spec = decoder.embedding, decoder.blocks[0].attention.body.spec
    assert (table.count, table.width) == (theirs.vocab_size, theirs.hidden_size)
    assert (spec.kv_heads, spec.head_size) == (theirs.num_key_value_heads, theirs.head_dim)
