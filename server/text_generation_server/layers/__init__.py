"""The layers that a model's tree is made of.

A layer is plain data: names, sizes and options, with no weights. Its `bind` reads the weights
through a `Loader`, gives them to a backend, and returns the layer's forward function. So one tree
serves the server, the quantizer and `inspect`, and checking a config needs no torch.
"""

from text_generation_server.layers.attention import Attention
from text_generation_server.layers.base import Layer, Step, Vector
from text_generation_server.layers.block import Block, Residual
from text_generation_server.layers.decoder import Decoder
from text_generation_server.layers.embedding import Embedding
from text_generation_server.layers.gated_delta_net import GatedDeltaNet
from text_generation_server.layers.latent_attention import KvUpProjection, LatentAttention
from text_generation_server.layers.linear import Linear
from text_generation_server.layers.mixer import Mixer
from text_generation_server.layers.mlp import Mlp
from text_generation_server.layers.moe import MoE
from text_generation_server.layers.mtp import MtpHead
from text_generation_server.layers.norm import Norm
from text_generation_server.layers.rotary import Rope
from text_generation_server.layers.short_conv import ConvKernel, ShortConv

__all__ = [
    "Attention",
    "Block",
    "ConvKernel",
    "Decoder",
    "Embedding",
    "GatedDeltaNet",
    "KvUpProjection",
    "LatentAttention",
    "Layer",
    "Linear",
    "Mixer",
    "Mlp",
    "MoE",
    "MtpHead",
    "Norm",
    "Residual",
    "Rope",
    "ShortConv",
    "Step",
    "Vector",
]
