"""Choosing a kernel: the best one that accepts a case and passes its self-check."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from loguru import logger

from text_generation_server.backends.cuda.kernel import Kernel, Target
from text_generation_server.backends.cuda.self_check import MismatchError
from text_generation_server.backends.device import Device
from text_generation_server.utils.errors import UserError

K = TypeVar("K", bound=Kernel[Any])
Bound = TypeVar("Bound")


class Chooser(Generic[K]):
    """Chooses among `kernels`, of which the best comes first. `job` names their work in the log.

    `forced` is the value of `flag`, which names the only kernel to try.
    """

    def __init__(
        self,
        target: Target,
        device: Device,
        job: str,
        kernels: Sequence[type[K]],
        flag: str | None = None,
        forced: str | None = None,
    ) -> None:
        self.job, self._device, self._flag, self._forced = job, device, flag, forced
        self._kernels = [kernel(target) for kernel in kernels if forced in (None, kernel.name)]
        if not self._kernels:
            names = ", ".join(kernel.name for kernel in kernels)
            raise UserError(f"There is no kernel named {forced!r}; give {flag} one of {names}")
        self._logged: set[tuple[str, str]] = set()
        self._verdicts: dict[Hashable, str | None] = {}
        self.uses: Counter[K] = Counter()

    def choose(
        self, subject: str, signature: Hashable, check: Callable[[K], None], case: object = None
    ) -> K:
        """Like `bind`, for kernels that hold no weights."""
        return self.bind(subject, signature, [case], lambda it: it, lambda it, _: check(it))

    def bind(
        self,
        subject: str,
        signature: Hashable,
        cases: Sequence[object],
        bind: Callable[[K], Bound],
        check: Callable[[K, Bound], None],
    ) -> Bound:
        """Binds the first kernel that accepts all `cases` and passes `check`.

        `subject` names them in the log. Calls with one subject and signature share one check.
        """
        reasons = []
        for kernel in self._kernels:
            key = (kernel, subject, signature)
            refusal = next(filter(None, map(kernel.refusal, cases)), None)
            level, reason = "INFO", refusal or self._verdicts.get(key)
            if reason is None:
                try:
                    bound = bind(kernel)
                    if key not in self._verdicts:
                        check(kernel, bound)
                        self._device.synchronize()
                except torch.OutOfMemoryError:
                    raise  # This is not the kernel's fault, and the next would need as much.
                except Exception as error:
                    remedy = f"another {self._flag}" if self._flag else "--backend cpu"
                    require_working(self._device, f"The {kernel.name} kernel", remedy, error)
                    logger.opt(exception=error).debug(f"{kernel.name} failed on {subject}")
                    level, reason = "WARNING", f"in its self-check, {describe(error)}"
                    self._verdicts[key] = reason
                else:
                    self._verdicts[key] = None
                    self.uses[kernel] += 1
                    return bound
            reasons.append(f"{kernel.name}: {reason}")
            if self._forced is None and (kernel.name, reason) not in self._logged:
                self._logged.add((kernel.name, reason))
                logger.log(level, f"Not using {kernel.name} for {subject}: {reason}")
        if self._forced is not None:
            raise UserError(
                f"{self._flag} {self._forced} cannot be used for {subject} ({reasons[0]}); "
                "leave the flag out to use the best kernel that can"
            )
        raise UserError(
            f"No kernel can be used for {subject} ({'; '.join(reasons)}); "
            "try another --dtype, or --backend cpu"
        )

    def is_capturable(self) -> bool:
        return all(kernel.capturable for kernel in self.uses)

    @property
    def is_forced(self) -> bool:
        return self._forced is not None

    def warn_of_no_effect(self) -> None:
        lack = f"the model has no {self.job} for {self._forced}"
        logger.warning(f"{self._flag} has no effect: {lack}")

    def summary(self) -> str:
        return f"{' and '.join(it.name for it, _ in self.uses.most_common())} for {self.job}"


def describe(error: Exception) -> str:
    if isinstance(error, MismatchError):
        return str(error.args[0])
    # Triton wraps an error once for each function that it was compiling.
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    # A compiler's message quotes the source first and ends with the cause.
    lines = str(error).strip().splitlines() or [""]
    gist = lines[0] if len(lines) == 1 else f"{lines[0]} ... {lines[-1].strip()}"
    return f"it raised {type(error).__name__}: {gist}"


def require_working(device: Device, subject: str, remedy: str, error: Exception) -> None:
    """After some faults, such as a stray address, the GPU runs nothing more for this process."""
    try:
        device.synchronize()
    except RuntimeError:
        raise UserError(
            f"{subject} left the GPU unusable ({describe(error)}); start again with {remedy}"
        ) from error
