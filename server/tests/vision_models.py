"""Tiny random vision models as transformers saves them, and what transformers makes of a chat."""

import copy
import importlib
import inspect
import sys
from base64 import b64encode
from io import BytesIO
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.pixtral import image_processing_pil_pixtral

import random_models
from checkpoint_files import fixture_path

_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_HEADS = {"num_attention_heads": 2}
_VOCABULARY = {"vocab_size": 576, "max_position_embeddings": 1024}
_WIDTH = random_models.SIZES["hidden_size"]

_GEMMA = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
_QWEN = {"vision_start_token": "<vs>", "vision_end_token": "<ve>", "image_token": "<pad>"}
_IDEFICS = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_OTHER_TOKENS = [*_IDEFICS, "[IMG_BREAK]", "[IMG_END]", "<|video|>", "<|video_pad|>"]

_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _text(case, **changes):
    model_type, options = random_models.CASES[case]
    return {"model_type": model_type, **random_models.SIZES, **options, **_VOCABULARY, **changes}


def _gemma4(case, **changes):
    tower = _TOWER | _HEADS | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4}
    text = _text(case, vocab_size_per_layer_input=_VOCABULARY["vocab_size"], **changes)
    config = {"text_config": text, "vision_config": tower | {"position_embedding_size": 128}}
    settings = {"patch_size": 4, "max_soft_tokens": 70}
    tokens = _GEMMA | {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
    return "gemma4", config, tokens, "<soft>", ("Gemma4", settings), ("Gemma4", {})


def _qwen(model_type, text, **tower):
    rope = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 1.0}
    text["rope_parameters"] = rope | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    tower |= {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
    tower |= {"patch_size": 4, "out_hidden_size": _WIDTH, "num_position_embeddings": 36}
    settings = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 1 << 24}}
    config = {"text_config": text, "vision_config": tower}
    return model_type, config, _QWEN, "<vs><pad><ve>", ("Qwen2VL", settings), ("Qwen3VL", {})


def _idefics(model_type, name):
    tower = _TOWER | _HEADS | {"image_size": 32, "patch_size": 4}
    config = {"text_config": _text("llama"), "vision_config": tower, "scale_factor": 2}
    settings = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    tokens, processor = {"image_token": "<image>"}, ("Idefics3", {"image_seq_len": 16})
    return model_type, config | {"pad_token_id": 0}, tokens, "<image>", (name, settings), processor


# The model's type and config, its tokens, what its template writes, and its two processors.
CASES = {
    "gemma3": (
        "gemma3",
        {
            "text_config": _text("gemma3"),
            "vision_config": _TOWER | _HEADS | {"image_size": 48, "patch_size": 4},
            "mm_tokens_per_image": 36,
        },
        _GEMMA,
        "<boi>",
        (
            "Gemma3",
            {"size": {"height": 48, "width": 48}, "do_pan_and_scan": True}
            | {"pan_and_scan_min_crop_size": 30, "pan_and_scan_max_num_crops": 2}
            | {"pan_and_scan_min_ratio_to_activate": 1.8},
        ),
        ("Gemma3", {"image_seq_length": 36}),
    ),
    "gemma4": _gemma4("gemma4"),
    "gemma4-bidirectional": _gemma4("gemma4-moe", use_bidirectional_attention="vision"),
    "mistral3": (
        "mistral3",
        {
            "text_config": _text("llama", model_type="mistral", num_key_value_heads=2),
            "vision_config": _TOWER | _HEADS | {"head_dim": 16, "image_size": 64, "patch_size": 4},
        },
        {"image_token": "[IMG]"},
        "[IMG]",
        ("Pixtral", {"size": {"longest_edge": 64}, "patch_size": 4}),
        ("Pixtral", {"patch_size": 4, "spatial_merge_size": 2}),
    ),
    "qwen3-vl": _qwen(
        "qwen3_vl",
        _text("llama", model_type="qwen3_vl_text", head_dim=16, num_key_value_heads=2),
        deepstack_visual_indexes=[0, 1],
    ),
    "qwen3.5": _qwen("qwen3_5", _text("qwen35")),
    "qwen3.5-moe": _qwen("qwen3_5_moe", _text("qwen35-moe")),
    "smolvlm": _idefics("smolvlm", "SmolVLM"),
}


def save_vision_model(directory, case):
    """Returns transformers' model and processor."""
    model_type, options, tokens, written, (name, settings), processor = copy.deepcopy(CASES[case])
    tokenizer = AutoTokenizer.from_pretrained(
        fixture_path("qwen2-exl2"), extra_special_tokens=tokens, model_max_length=1024
    )
    tokenizer.add_tokens(_OTHER_TOKENS, special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", written)
    config = AutoConfig.for_model(model_type, **options)
    for key, token in tokens.items():
        setattr(config, f"{key}_id", tokenizer.convert_tokens_to_ids(token))

    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for key, parameter in model.named_parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
        if key.endswith(".A_log"):  # The initial rates forget a token at the very next one.
            parameter.data.uniform_(-6, -1)
    image_processor = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
    for part in (model, tokenizer, image_processor):
        part.save_pretrained(directory)
    return model, _processor(*processor, image_processor=image_processor, tokenizer=tokenizer)


def _processor(name, settings, **parts):
    """transformers' processor, without its parts for video and audio, which need torchvision."""
    whole = _pixtral() if name == "Pixtral" else getattr(transformers, f"{name}Processor")
    kind = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    absent = {"video_processor", "feature_extractor"} & set(inspect.signature(whole).parameters)
    template = parts["tokenizer"].chat_template
    return kind(**dict.fromkeys(absent), **parts, **settings, chat_template=template)


def _pixtral():
    """Its module takes one function from torchvision's image processor, which Pillow's has too."""
    package = "transformers.models.pixtral"
    stand_in = {f"{package}.image_processing_pixtral": image_processing_pil_pixtral}
    with mock.patch.dict(sys.modules, stand_in):
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor


def noise(seed, width, height):
    pixels = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return Image.fromarray(pixels).resize((width, height))


def file_of(picture, kind="PNG", **options):
    picture.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def data_url(picture):
    file = picture if isinstance(picture, bytes) else file_of(picture)
    return f"data:image/png;base64,{b64encode(file).decode()}"


def user(*parts):
    """A message for Chat Completions, from texts and pictures."""

    def part(it):
        if isinstance(it, str):
            return {"type": "text", "text": it}
        return {"type": "image_url", "image_url": {"url": data_url(it)}}

    return {"role": "user", "content": list(map(part, parts))}


@torch.no_grad()
def greedy(model, processor, messages, count, stops=False):
    """transformers' prompt ids, and the ids and log-probabilities of up to `count` new tokens."""
    messages, pictures = copy.deepcopy(messages), []
    for part in (it for of in messages if of["role"] == "user" for it in of["content"]):
        if part["type"] == "image_url":
            pictures.append(transformers.image_utils.load_image(part.pop("image_url")["url"]))
            part["type"] = "image"
    template = processor.chat_template
    text = processor.tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, add_generation_prompt=True
    )
    # Gemma 3's processor crops only if the call says so.
    crops = {key: it for key, it in vars(processor.image_processor).items() if "pan_and" in key}
    options = {"add_special_tokens": False, "return_tensors": "pt", **crops}
    inputs = processor(images=[pictures], text=[text], **options)
    known = torch.zeros(model.config.text_config.vocab_size, dtype=torch.bool)
    known[: len(processor.tokenizer)] = True
    result = model.generate(
        **inputs,
        max_new_tokens=count,
        do_sample=False,
        logits_processor=[lambda _, scores: scores.masked_fill(~known, -torch.inf)],
        output_scores=True,
        return_dict_in_generate=True,
        **({} if stops else {"eos_token_id": len(known) - 1}),
    )
    logprobs, ids = torch.cat(result.scores).log_softmax(1).max(1)
    return inputs["input_ids"][0].tolist(), ids.tolist(), logprobs.tolist()
