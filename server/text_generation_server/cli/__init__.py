"""The `text-generation-server` command.

Each command imports what it needs, so that help and downloads do not wait for torch.
"""

import typer

from text_generation_server.cli import download, inspect, quantize, serve
from text_generation_server.utils import logs

app = typer.Typer(
    help="Shardline's model shard, and the tools that prepare checkpoints for it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command("download-weights")(download.download_weights)
app.command("inspect")(inspect.inspect_model)
app.command("serve")(serve.serve)
app.command("quantize")(quantize.quantize_model)
app.command("evaluate")(quantize.evaluate_model)


def main() -> None:
    with logs.exit_on_error():
        app()
