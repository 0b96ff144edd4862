"""Choosing a kernel: the best one that accepts a case and passes its self-check."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar, Generic, Protocol, TypeVar

import torch
from loguru import logger

from text_generation_server.backends.cuda.self_check import MismatchError
from text_generation_server.backends.device import Device
from text_generation_server.utils.errors import UserError


class Named(Protocol):
    name: ClassVar[str]


Kernel = TypeVar("Kernel", bound=Named)
Bound = TypeVar("Bound")


class Chooser(Generic[Kernel]):
    """Chooses among `kernels`, which are best first. `forced` is the value of `flag`."""

    def __init__(
        self,
        job: str,
        kernels: Sequence[Kernel],
        device: Device,
        flag: str | None = None,
        forced: str | None = None,
    ) -> None:
        self._job, self._device, self._flag, self._forced = job, device, flag, forced
        self._kernels = [kernel for kernel in kernels if forced in (None, kernel.name)]
        if not self._kernels:
            names = ", ".join(kernel.name for kernel in kernels)
            raise UserError(f"There is no kernel named {forced!r}; give {flag} one of {names}")
        self._logged: set[tuple[str, str]] = set()
        self._verdicts: dict[tuple[str, Hashable], str | None] = {}
        self.uses: Counter[str] = Counter()

    def choose(
        self,
        case: str,
        signature: Hashable,
        bind: Callable[[Kernel], Bound],
        check: Callable[[Bound], None],
        refusal: Callable[[Kernel], str | None] = lambda _: None,
    ) -> Bound:
        """Binds the first kernel that works. Cases with one `signature` share one check."""
        reasons = []
        for kernel in self._kernels:
            key = (kernel.name, signature)
            level, reason = "INFO", refusal(kernel) or self._verdicts.get(key)
            if reason is None:
                try:
                    bound = bind(kernel)
                    if key not in self._verdicts:
                        check(bound)
                        self._device.synchronize()
                except torch.OutOfMemoryError:
                    raise  # No fault of the kernel's, and the next would need no less.
                except Exception as error:
                    remedy = f"another {self._flag}" if self._flag else "--backend cpu"
                    require_working(self._device, f"The {kernel.name} kernel", remedy, error)
                    logger.opt(exception=error).debug(f"{kernel.name} failed on {case}")
                    level, reason = "WARNING", f"in its self-check, {describe(error)}"
                    self._verdicts[key] = reason
                else:
                    self._verdicts[key] = None
                    self.uses[kernel.name] += 1
                    return bound
            reasons.append(f"{kernel.name}: {reason}")
            if self._forced is None and (kernel.name, reason) not in self._logged:
                self._logged.add((kernel.name, reason))
                logger.log(level, f"Not using {kernel.name} for {case}: {reason}")
        if self._forced is not None:
            raise UserError(
                f"{self._flag} {self._forced} cannot be used for {case} ({reasons[0]}); "
                "leave the flag out to use the best kernel that can"
            )
        raise UserError(
            f"No kernel can be used for {case} ({'; '.join(reasons)}); "
            "try another --dtype, or --backend cpu"
        )

    def warn_if_forced_in_vain(self) -> None:
        if self._forced is not None and not self.uses:
            logger.warning(f"{self._flag} has no effect: the model has no {self._job}")

    def summary(self) -> str:
        return f"{' and '.join(name for name, _ in self.uses.most_common())} for {self._job}"


def describe(error: Exception) -> str:
    if isinstance(error, MismatchError):
        return str(error.args[0])
    # A compiler's message quotes the source first and ends with the cause.
    lines = str(error).strip().splitlines() or [""]
    gist = lines[0] if len(lines) == 1 else f"{lines[0]} ... {lines[-1].strip()}"
    return f"it raised {type(error).__name__}: {gist}"


def require_working(device: Device, culprit: str, remedy: str, error: Exception) -> None:
    """After some faults, such as a stray address, the GPU runs nothing more for this process."""
    try:
        device.synchronize()
    except RuntimeError:
        raise UserError(
            f"{culprit} left the GPU unusable ({describe(error)}); start again with {remedy}"
        ) from error
