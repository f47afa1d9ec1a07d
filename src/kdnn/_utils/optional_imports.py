"""Tell the user how to install an optional dependency."""

import importlib


def require_extra(extra: str, *module_names: str, hint: str = "") -> None:
    for module_name in module_names:
        try:
            importlib.import_module(module_name)
        except ImportError as error:
            raise ImportError(
                f"This needs {module_name}, which comes with the extra kdnn[{extra}]. "
                f'In a copy of kdnn\'s source, run: pip install ".[{extra}]"{hint}'
            ) from error
