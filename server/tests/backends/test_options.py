"""Options that only the CUDA backend has, given to the others."""

import pytest

from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.utils.errors import UserError


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("option", "value"),
    [("kv_cache_dtype", "fp8_e5m2"), ("matrix_kernel", "triton"), ("attention_kernel", "torch")],
)
def test_what_would_change_answers_is_refused(name, option, value):
    with pytest.raises(UserError, match=f"--{option.replace('_', '-')} {value} needs the cuda"):
        create_backend(BackendOptions(name, **{option: value}))
