"""Takes byte counts from huggingface_hub, which reports them only to a tqdm progress bar."""

from typing import Any

from huggingface_hub.utils.tqdm import tqdm

from text_generation_server.utils.progress import Transfer


def silent_bar(transfer: Transfer | None) -> type[tqdm]:
    """Returns a `tqdm_class` that draws nothing, and advances `transfer` if there is one."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            if transfer is not None:
                transfer.advance(n or 0)

        def update_transfer(self, n: float | None = 1) -> None:
            """Ignores Xet's bytes on the wire, which `update` would otherwise count again."""

        def set_transfer_postfix_str(self, postfix: str, refresh: bool = False) -> None:
            """The library calls this on any bar that has `update_transfer`."""

    return Bar
