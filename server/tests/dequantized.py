"""A quantized checkpoint as a dense model of transformers."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D


@torch.no_grad()
def load_into_transformers(checkpoint, exactly=False):
    """Unless `exactly`, EXL2 is rounded to float16, as for the fixtures' expected logits."""
    config = AutoConfig.from_pretrained(checkpoint.directory).get_text_config()
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", dtype=torch.float32
    ).eval()
    if config.model_type == "gpt2" and checkpoint.has("wte.weight"):  # exllamav2's names.
        checkpoint.tensors.rename(lambda name: name if "lm_head" in name else f"transformer.{name}")
    head_name = "embed_out" if config.model_type == "gpt_neox" else "lm_head"
    for name, module in model.named_modules():
        if isinstance(module, Conv1D):
            module.weight.copy_(_weight(checkpoint, name, config, *module.weight.shape).T)
            module.bias.copy_(_conv_bias(checkpoint, name, module.nf))
            continue
        if not isinstance(module, torch.nn.Linear):
            for key, parameter in module.named_parameters(name, recurse=False):
                parameter.copy_(_parameter(checkpoint, key, parameter.shape))
            continue
        sizes = (module.in_features, module.out_features)
        if module is model.get_output_embeddings():
            if checkpoint.has_packed_parts(head_name) or not config.tie_word_embeddings:
                matrix = checkpoint.matrix(head_name, *sizes)
                module.weight = torch.nn.Parameter(matrix.dequantize().T)
            checkpoint.tensors.skip([f"{head_name}.weight"])
        else:
            module.weight.copy_(_weight(checkpoint, name, config, *sizes))
        if checkpoint.format_name == "exl2" and not exactly:
            module.weight.copy_(module.weight.half())
        if checkpoint.has(scales := name.replace("dense_4h_to_h", "act.scales")):
            module.weight /= checkpoint.tensor(scales, sizes[:1])
        if module.bias is not None:
            module.bias.copy_(checkpoint.bias(name, module.out_features))
    saved = model.state_dict()
    for key, buffer in model.named_buffers():
        if key in saved:
            buffer.copy_(checkpoint.tensor(key, buffer.shape))
    return model


def _weight(checkpoint, module, config, inputs, outputs):
    """[outputs, inputs]. EXL2 stores the parts of merged modules apart."""
    parent, _, name = module.rpartition(".")
    widths = {name: outputs}
    if name == "qkv_proj" and not checkpoint.has_matrix(module):
        kv = (outputs - config.hidden_size) // 2
        widths = {"q_proj": config.hidden_size, "k_proj": kv, "v_proj": kv}
    if name == "c_attn" and not checkpoint.has_matrix(module):
        widths = dict.fromkeys(("q_proj", "k_proj", "v_proj"), outputs // 3)
    if name == "gate_up_proj" and not checkpoint.has_matrix(module):
        widths = {"gate_proj": outputs // 2, "up_proj": outputs // 2}
    parts = (checkpoint.matrix(f"{parent}.{part}", inputs, width) for part, width in widths.items())
    return torch.cat([part.dequantize().T for part in parts])


def _conv_bias(checkpoint, module, outputs):
    if checkpoint.has(f"{module}.bias"):
        return checkpoint.tensor(f"{module}.bias", (outputs,))
    names = (module.replace("c_attn", f"{part}_proj.bias") for part in "qkv")
    return torch.cat([checkpoint.tensor(name, (outputs // 3,)) for name in names])


def _parameter(checkpoint, key, shape):
    """transformers stacks an MoE's experts, and renames Mixtral's modules."""
    names = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
    if checkpoint.config.model_type == "mixtral":
        key = key.replace(".mlp.", ".block_sparse_moe.")
    if checkpoint.config.model_type in ("mixtral", "lfm2_moe"):
        names = {"gate_up_proj": ["w1", "w3"], "down_proj": ["w2"]}
    parent, _, name = key.rpartition(".")
    if not parent.endswith(".experts"):
        return checkpoint.tensor(key, shape)
    if checkpoint.config.model_type == "gpt_oss":
        return _alternating_stack(checkpoint, parent, name, shape)
    count, outputs, inputs = shape
    parts = [
        checkpoint.matrix(f"{parent}.{expert}.{part}", inputs, outputs // len(names[name]))
        for expert in range(count)
        for part in names[name]
    ]
    return torch.cat([part.dequantize().T for part in parts]).view(shape)


def _alternating_stack(checkpoint, experts, name, shape):
    """gpt-oss has the outputs last, and alternates those of the gate and the up projection."""
    parts = ["gate_proj", "up_proj"] if name.startswith("gate_up") else ["down_proj"]
    outputs = shape[-1] // len(parts)

    def read(module):
        if name.endswith("_bias"):
            return checkpoint.tensor(f"{module}.bias", (outputs,))
        return checkpoint.matrix(module, shape[1], outputs).dequantize()

    modules = [[f"{experts}.{expert}.{part}" for part in parts] for expert in range(shape[0])]
    return torch.stack([torch.stack([*map(read, own)], dim=-1).flatten(-2) for own in modules])
