"""Loads checkpoints with another project's reader, in that reader's own Python environment.

Usage: reader_probe.py READER DIRECTORY...

Beside each DIRECTORY it writes DIRECTORY.READER.pt, a dict with what the reader made of the
checkpoint, or with the `traceback` of its error. Nothing here may import Shardline.
"""

import contextlib
import io
import json
import sys
import tempfile
import traceback
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
from safetensors.torch import load_file

TOKEN_IDS = torch.arange(3, 40)[None]


def config_of(directory):
    return json.loads(Path(directory, "config.json").read_text())


def method_of(directory):
    return config_of(directory)["quantization_config"]["quant_method"]


def logits_of(model):
    return {"logits": model(TOKEN_IDS).logits[0].float()}


def read_transformers(directory):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(directory)
    if backend := {"gptq": "torch", "awq": "torch_awq"}.get(method_of(directory)):
        config.quantization_config["backend"] = backend  # The others compile a kernel first.
    model, info = AutoModelForCausalLM.from_pretrained(
        directory,
        config=config,
        device_map="cpu",
        attn_implementation="eager",
        output_loading_info=True,
    )
    if info["missing_keys"]:
        raise ValueError(f"Initialized at random: {sorted(info['missing_keys'])[:3]}")
    return logits_of(model)


def read_gptqmodel(directory):
    from gptqmodel import GPTQModel

    backend = "awq_torch" if method_of(directory) == "awq" else "gptq_torch"
    loaded = GPTQModel.load(
        directory, device="cpu", backend=backend, dtype=torch.float16, attn_implementation="eager"
    )
    return logits_of(loaded.model)


def read_exllamav2(directory):
    """Its kernels need a GPU, so this stops at the modules, their tensors and the RoPE tables."""
    sys.modules.setdefault("exllamav2_ext", MagicMock())  # Importing would compile it.
    from exllamav2 import ExLlamaV2, ExLlamaV2Config
    from exllamav2.attn import ExLlamaV2Attention
    from exllamav2.linear import ExLlamaV2Linear
    from exllamav2.rope import get_rope_params

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        config = ExLlamaV2Config(directory)
    if "unknown architecture" in printed.getvalue():
        raise ValueError(printed.getvalue())
    model, stored = ExLlamaV2(config), config.tensor_file_map
    for key, module in model.modules_dict.items():
        if isinstance(module, ExLlamaV2Linear):
            names = [name for name in (key, module.alt_key) if name]
            suffixes = (".q_weight", ".qweight", ".weight")
            if not any(name + suffix in stored for name in names for suffix in suffixes):
                raise ValueError(f"No tensor for {key}")
    for key, file in stored.items():  # Its kernels unpack GPTQ as 4 bits, whatever the config says.
        module = model.modules_dict.get(key.removesuffix(".qweight"))
        if module and len(load_file(file)[key]) * 8 != module.in_features:
            raise ValueError(f"{key} does not have 4 bits")
    layers = [module for module in model.modules if isinstance(module, ExLlamaV2Attention)]
    ropes = [
        (config.rotary_embedding_base, config.scale_pos_emb),
        (config.rotary_embedding_base_alt, config.scale_pos_emb_alt),
    ]
    return {
        "inv_freq": [
            get_rope_params("cpu", config, theta)[0] / scale
            for theta, scale in (ropes[layer.rope_index] for layer in layers)
        ],
        "windows": [layer.sliding_window or None for layer in layers],
        "query_pre_attn_scalar": config.query_pre_attn_scalar,
    }


def read_vllm(directory):
    """The wheel has only GPU kernels, so this stops when every parameter has been loaded."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    arguments = EngineArgs(
        model=directory,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=32,
        model_loader_extra_config={"enable_weights_track": True},
    )
    # No Triton kernel is run, and inspecting each model's class in a subprocess is only slower.
    with (
        patch("vllm.triton_utils.HAS_TRITON", True),
        patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()),
    ):
        config = arguments.create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        if not torch.distributed.is_initialized():
            store = f"file://{tempfile.mkdtemp()}/store"
            distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.destroy_model_parallel()  # The last model may have had no group for experts.
        distributed.ensure_model_parallel_initialized(1, 1)
        with marlin_experts():
            model = initialize_model(config)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    weights = {name: vllm_weight(module) for name, module in model.named_modules()}
    return {
        "weights": {name: each for name, each in weights.items() if each is not None},
        "changes_dtype": str(config.model_config.dtype) != f"torch.{config_of(directory)['dtype']}",
    }


@contextlib.contextmanager
def marlin_experts():
    """Lays out experts for Marlin, as on an NVIDIA GPU. The wheel has no backend for them here."""
    from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend

    torch.ops._C.gelu_new = None  # GPT-2 looks this kernel up when it is built.
    choice = MagicMock(return_value=(WNA16MoEBackend.MARLIN, MagicMock()))
    experts = "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_wna16"
    with contextlib.ExitStack() as stack:
        for module in ("auto_awq", "auto_gptq", experts):
            name = f"vllm.model_executor.layers.quantization.{module}.select_wna16_moe_backend"
            stack.enter_context(patch(name, choice))
        yield


def require_marlin(quant_type, group_size):
    """On an NVIDIA GPU every GPTQ layer makes this check, which batch-invariant mode skips."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils

    gpu = MagicMock(**{f"is_{other}.return_value": False for other in ("cpu", "xpu", "rocm")})
    gpu.get_device_capability().to_int.return_value = 80
    with patch.object(marlin_utils, "current_platform", gpu):
        marlin_utils.verify_marlin_supported(quant_type, group_size)


def vllm_weight(module):
    """A linear layer's [inputs, outputs], as the plain torch of batch-invariant mode decodes it."""
    from vllm.model_executor.determinism.batch_invariant import dequantize_gptq_weight

    method = getattr(module, "quant_method", None)
    if type(method).__name__ == "AutoGPTQLinearMethod":
        require_marlin(method.quant_type, method.quant_config.group_size)
        return dequantize_gptq_weight(
            module.qweight.data,
            module.scales.data.float(),
            num_bits=method.quant_type.size_bits,
            group_size=method.quant_config.group_size,
            zero_bias=method.quant_type.bias,
        )
    if type(method).__name__ == "CompressedTensorsLinearMethod":
        module.scheme.kernel, module.weight_scale.data = None, module.weight_scale.data.float()
        with patch(f"{type(module.scheme).__module__}.matmul_batch_invariant", torch.matmul):
            return module.scheme.apply_weights(module, torch.eye(module.input_size), None)
    return None


def probe(reader, directory):
    try:
        with torch.no_grad():
            result = globals()[f"read_{reader}"](directory)
    except Exception:
        result = {"traceback": traceback.format_exc()}
    torch.save(result, f"{directory}.{reader}.pt")


if __name__ == "__main__":
    for each in sys.argv[2:]:
        probe(sys.argv[1], each)
