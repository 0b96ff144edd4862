"""A quantized checkpoint as a dense model of transformers."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM


@torch.no_grad()
def load_into_transformers(checkpoint):
    config = AutoConfig.from_pretrained(checkpoint.directory)
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", dtype=torch.float32
    ).eval()
    head_name = "embed_out" if config.model_type == "gpt_neox" else "lm_head"
    for name, module in model.named_modules():
        if not isinstance(module, torch.nn.Linear):
            for key, parameter in module.named_parameters(name, recurse=False):
                parameter.copy_(checkpoint.tensor(key, parameter.shape))
            continue
        sizes = (module.in_features, module.out_features)
        if module is model.get_output_embeddings():
            matrix = checkpoint.head(head_name, *sizes, config.tie_word_embeddings)
        else:
            matrix = checkpoint.matrix(name, *sizes)
        if matrix is not None:
            module.weight = torch.nn.Parameter(matrix.dequantize().T)
        if checkpoint.format_name == "exl2":  # Its expected logits come from float16 weights.
            module.weight.copy_(module.weight.half())
        if checkpoint.has(scales := name.replace("dense_4h_to_h", "act.scales")):
            module.weight /= checkpoint.tensor(scales, sizes[:1])
        if module.bias is not None:
            module.bias.copy_(checkpoint.bias(name, module.out_features))
    return model
