import subprocess
import sys

SCRIPT = """
import sys
from text_generation_server.utils import torch_import

with torch_import.quickly():
    import text_generation_server.service.server
import torch

def has_meta_kernel():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_int_mm", "Meta")

assert not has_meta_kernel()
torch_import.finish()
assert has_meta_kernel()
"""


def test_the_meta_registrations_wait_for_finish():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
