from typing import Annotated

from typer import Option


def run_compile(
    p: Annotated[list[float] | None, Option("--p", metavar="P", min=1, help="A distance to cover. Default: 2.")] = None,
    periodic: Annotated[bool, Option("--periodic", help="Cover periodic boxes too.")] = False,
) -> None:
    """Compile now what the installation did not, so that no later run waits for it.

    \b
    Example:
      kdnn compile --p 1 --p 2
    """
    from kdnn._precompile import compile_kernels

    compile_kernels(ps=p or [2], periodic=periodic)
