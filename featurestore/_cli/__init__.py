"""The `featurestore` command."""

import traceback
from pathlib import Path
from typing import Any

import click

import featurestore
from featurestore._cli.changing import COMMANDS
from featurestore._cli.exporting import copy_command, export_command
from featurestore._cli.importing import import_command
from featurestore._cli.inspecting import DAMAGED, FAILED, info, printable, verify
from featurestore._errors import CorruptStoreError, FeatureStoreError
from featurestore._format import kernel


class _Commands(click.Group):
    """Shows our own errors as a message and an exit code, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FeatureStoreError as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            ctx.exit(DAMAGED if isinstance(error, CorruptStoreError) else FAILED)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        # click and Python would exit with 1, which tells a script that the store is damaged.
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            ctx.exit(FAILED)
        except Exception:
            traceback.print_exc()
            ctx.exit(FAILED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(f"{featurestore.__version__} ({kernel.describe()})")
def main() -> None:
    """One compressed Zarr store for features.

    The exit code is 0 on success, 1 if a store is damaged and 2 for any other error.
    """


@main.command()
@click.option(
    "--fashion-mnist",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Use Fashion-MNIST from this folder. Debian's package dataset-fashion-mnist puts it in "
    "/usr/share/datasets/fashion-mnist.",
)
@click.option("--keep", metavar="PATH", help="Write the store here, and not to a temporary folder.")
@click.option(
    "--resnet50",
    is_flag=True,
    help="Compare ResNet-50's layers too. It needs transformers, and downloads 100 MB.",
)
def demo(fashion_mnist: Path | None, keep: str | None, resnet50: bool) -> None:
    """Write features once, then train sklearn, xgboost and torch on them."""
    from featurestore._cli.demo import run

    run(fashion_mnist, keep, resnet50, click.echo)


main.add_command(copy_command)
main.add_command(export_command)
main.add_command(import_command)
main.add_command(info)
main.add_command(verify)
for command in COMMANDS:
    main.add_command(command)
