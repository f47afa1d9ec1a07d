"""Compare kdnn with other libraries, check the results, and write the tables and charts of the docs."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

from benchmarks.report import DOCS_DIRECTORY

DEFAULT_SECTIONS = (
    "machine",
    "programs",
    "nearest",
    "small_calls",
    "ranges",
    "dimensions",
    "updates",
    "estimators",
    "accuracy",
    "cluster",
)
# These need other hardware, or print constants for the source.
OPTIONAL_SECTIONS = ("threads", "gpu", "cost_model")


def write_table(name: str, table: str) -> None:
    """Replace the text between `<!-- name -->` and the next `<!-- end -->`."""
    for page in DOCS_DIRECTORY.glob("*.md"):
        before, marker, remainder = page.read_text("utf-8").partition(f"<!-- {name} -->\n")
        if marker:
            page.write_text(f"{before}{marker}{table}\n{remainder[remainder.index('<!-- end -->') :]}", "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", choices=DEFAULT_SECTIONS + OPTIONAL_SECTIONS)
    parser.add_argument("--data", type=Path, metavar="DIR", help="real sets: points/*.npz, tables/*.npz and files/")
    parser.add_argument("--dry-run", action="store_true", help="print the tables, and do not change the docs")
    arguments = parser.parse_args()
    if arguments.data and not any(arguments.data.glob("*/*.npz")):
        parser.error(f"{arguments.data} has no points/*.npz or tables/*.npz")
    if len(arguments.sections) != 1:
        # One process for each section, so that no peer's threads or memory affect the next.
        flags = ["--data", str(arguments.data)] * bool(arguments.data) + ["--dry-run"] * arguments.dry_run
        for section in arguments.sections or DEFAULT_SECTIONS:
            subprocess.run([sys.executable, "-m", "benchmarks", section, *flags], check=True)
        return
    for name, result in importlib.import_module(f"benchmarks.{arguments.sections[0]}").run_section(arguments.data):
        print(f"\n{name}\n\n{result}" if isinstance(result, str) else f"\n{name}.png", flush=True)
        if arguments.dry_run:
            continue
        if isinstance(result, str):
            write_table(name, result)
        else:
            result.savefig(DOCS_DIRECTORY / "images" / f"{name}.png", dpi=90)


if __name__ == "__main__":
    main()
