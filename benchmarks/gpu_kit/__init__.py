"""Every check and measurement of the cuda backend, for a machine without a network or Rust."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
"""The top of the checkout or of the unpacked kit, which holds a copy of the checkout."""

EXLLAMAV2_SOURCE = "exllamav2-source"
"""The kit's folder for that wheel. It is on no path, since importing it would start a build."""
