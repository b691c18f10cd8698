"""`intarsia completion`."""

import click


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's completion script.

    Use it as in: eval "$(intarsia completion bash)"
    """
    from click.shell_completion import shell_complete

    context.exit(
        shell_complete(context.find_root().command, {}, "intarsia", "_INTARSIA_COMPLETE", f"{shell}_source")
    )
