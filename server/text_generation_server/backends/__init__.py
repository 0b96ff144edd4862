"""The operations that models are written against, and the back ends that provide them."""

from text_generation_server.backends.base import Backend
from text_generation_server.errors import UserError


def create_backend(name: str | None, dtype: str | None, threads: int | None) -> Backend:
    """Each argument may be None, for the default. Only the chosen back end is imported."""
    match name:
        case None | "cpu":
            from text_generation_server.backends.cpu import CpuBackend

            return CpuBackend(dtype or "float16", threads)
        case "reference":
            from text_generation_server.backends.reference import ReferenceBackend

            return ReferenceBackend(dtype or "float32", threads)
        case _:
            raise UserError(f"There is no back end named {name!r}; use cpu or reference")
