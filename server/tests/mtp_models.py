"""Tiny models with an MTP head under the released names, and transformers' reading of them."""

import re

import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from checkpoint_files import edit_json, edit_tensors, read_tensors
from random_models import save_random_model

LAYERS = 2
"""The last is then full attention in Qwen, and a MoE in all that have one."""
_QWEN_NAMES = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")
_DEEPSEEK_NAMES = ("enorm", "hnorm", "shared_head.norm", "eh_proj")


def head_prefix(case):
    return "mtp." if case.startswith("qwen") else f"model.layers.{LAYERS}."


def save_with_head(directory, case, **changes):
    """The head's block has the shapes of the model's last, and values of its own."""
    if case == "qwen3-next":
        changes |= {"mlp_only_layers": [0]}
    model = save_random_model(directory, case, num_hidden_layers=LAYERS, **changes)
    is_qwen, hidden = case.startswith("qwen"), model.config.hidden_size
    last, block = f"model.layers.{LAYERS - 1}.", "layers.0." * is_qwen
    head = {
        block + name.removeprefix(last): tensor + 0.1 * torch.randn_like(tensor)
        for name, tensor in read_tensors(directory).items()
        if name.startswith(last)
    }
    *norms, projection = _QWEN_NAMES if is_qwen else _DEEPSEEK_NAMES
    head |= {f"{norm}.weight": (not is_qwen) + 0.3 * torch.randn(hidden) for norm in norms}
    head[f"{projection}.weight"] = torch.randn(hidden, 2 * hidden) / hidden**0.5
    if not is_qwen:
        head["embed_tokens.weight"] = model.get_input_embeddings().weight.detach().clone()
        head["shared_head.head.weight"] = model.lm_head.weight.detach().clone()
        edit_json(directory / "config.json", num_nextn_predict_layers=1)
    elif case != "qwen3-next":
        edit_json(directory / "config.json", mtp_num_hidden_layers=1)
    edit_tensors(directory, {head_prefix(case) + name: tensor for name, tensor in head.items()})
    return model


class Oracle:
    """transformers' model and its `MtpModel`, which finds the head's tensors by itself."""

    def __init__(self, directory, case):
        self.model = AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager")
        # transformers knows where the head is only in models of the released sizes.
        self.model._keys_to_ignore_on_load_unexpected = [head_prefix(case).replace(".", r"\.")]
        config = self.model.config
        config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
        config.mlp_only_layers = []  # It would take the head for the model's first layer.
        if hasattr(config, "layer_types"):
            config.mtp_layer_types = ["full_attention"]
        self.head = MtpModel.from_pretrained(self.model).eval()

    @torch.no_grad()
    def draft_logits(self, token_ids, drafts):
        """The head's logits after `token_ids`, and then after each of `drafts` in turn."""
        hidden = self.model.model(torch.tensor([token_ids[:-1]])).last_hidden_state
        logits = []
        for count in range(len(drafts) + 1):
            inputs = torch.tensor([token_ids[1:] + drafts[:count]])
            positions = torch.arange(inputs.shape[1])[None] + 1
            output = self.head.forward_layer(0, hidden, positions, None, input_ids=inputs)
            hidden = torch.cat([hidden, output[:, -1:]], dim=1)
            logits.append(self.model.lm_head(output[0, -1]))
        return torch.stack(logits)


def make_the_head_predict(directory, case):
    """Changes a checkpoint so that its head is usually right, but only with a correct KV cache.

    The model's first layer is made weak, and the head becomes its second over the next token's
    embedding. What it then misses is the first token, and the little that the first layer adds.
    """
    tensors, prefix, is_qwen = read_tensors(directory), head_prefix(case), case.startswith("qwen")
    table, last = tensors["model.embed_tokens.weight"], f"model.layers.{LAYERS - 1}."
    hidden = table.shape[1]
    changes = {"model.embed_tokens.weight": torch.nn.functional.rms_norm(table, [hidden])}
    for name, tensor in tensors.items():
        if name.startswith(last):
            changes[prefix + "layers.0." * is_qwen + name.removeprefix(last)] = tensor.clone()
        elif re.fullmatch(r"model\.layers\.0\..*\.(o|out|down)_proj\.(weight|bias)", name):
            changes[name] = 0.01 * tensor
    embedding_norm, _, norm, projection = _QWEN_NAMES if is_qwen else _DEEPSEEK_NAMES
    changes[f"{prefix}{embedding_norm}.weight"] = torch.full([hidden], float(not is_qwen))
    changes[f"{prefix}{norm}.weight"] = tensors["model.norm.weight"].clone()
    changes[f"{prefix}{projection}.weight"] = torch.eye(hidden, 2 * hidden)
    edit_tensors(directory, changes)
