"""Tiny random models that embed or rerank, as transformers and sentence-transformers save them."""

import shutil

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from transformers import AutoConfig, AutoModel

from checkpoint_files import fixture_path
from text_generation_server.checkpoint import Checkpoint
from text_generation_server.models import tasks
from text_generation_server.pb.shard_pb2 import EncodeRequest, WarmupRequest
from text_generation_server.runner.pooling import PoolingRunner, load_pooling_model

HIDDEN = 64
LIMITS = WarmupRequest(max_step_tokens=400, num_slots=6, max_total_tokens=300)
_SIZES = {
    "vocab_size": 512,
    "hidden_size": HIDDEN,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 310,
    "initializer_range": 0.2,
}
_QWEN3 = {"num_key_value_heads": 2, "head_dim": 32}


def save_model(directory, model_type, kind=AutoModel, **changes):
    """Returns transformers' model. Norms and biases are random too, so none can be left out."""
    torch.manual_seed(0)
    sizes = _SIZES | (_QWEN3 if model_type == "qwen3" else {}) | changes
    model = kind.from_config(AutoConfig.for_model(model_type, **sizes)).eval()
    for vector in (it for it in model.parameters() if it.dim() == 1):
        vector.data += 0.2 * torch.randn_like(vector)
    model.save_pretrained(directory)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(fixture_path("qwen2-exl2") / name, directory)
    return model


def save_embedder(directory, model_type, modes, normalizes=False, **settings):
    """Returns the package's model. `settings` are its own, such as `prompts`."""
    save_model(directory, model_type)
    # Left to itself, the package would put each input into the tokenizer's chat template.
    text = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    body = Transformer(str(directory), modality_config=text, module_output_name="token_embeddings")
    modules = [body, Pooling(HIDDEN, modes), *[Normalize()] * normalizes]
    model = SentenceTransformer(modules=modules, device="cpu", **settings)
    model.save(str(directory), create_model_card=False)
    return model


def load_runner(directory, backend, flag=None):
    checkpoint = Checkpoint.open(str(directory))
    model = load_pooling_model(checkpoint, backend, tasks.choose_task(checkpoint, flag))
    return PoolingRunner(model, LIMITS)


def random_inputs(lengths):
    """Their ids leave out those that the families pad with."""
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(2, 500, (length,), generator=generator) for length in lengths]


def encode(runner, inputs, token_types=None):
    ids = torch.cat(inputs)
    types = torch.zeros_like(ids) if token_types is None else torch.cat(token_types)
    fields = {"token_ids": ids.tolist(), "token_types": types.tolist()}
    return torch.from_numpy(runner.encode(EncodeRequest(lengths=map(len, inputs), **fields)))


@torch.no_grad()
def vectors_of(model, inputs):
    """sentence-transformers' vector for each input, computed alone."""
    features = (
        {"input_ids": it[None], "attention_mask": torch.ones_like(it)[None]} for it in inputs
    )
    return torch.cat([model(each)["sentence_embedding"] for each in features])
