"""The small floating-point types, as the value of each code."""

import torch

E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
"""FP8. Codes 0x7F and 0xFF are NaN, and readers must refuse them: the kernels would not notice."""

_E2M1_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

E2M1 = torch.cat([_E2M1_MAGNITUDES, -_E2M1_MAGNITUDES])
"""FP4, the values of MXFP4 and NVFP4."""
