"""Colors, new axes, and users' text in a font that can show it."""

import contextlib
import functools
import warnings
from collections.abc import Iterable
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes

from kdnn._utils.text import escape_control_characters

TEXT_COLOR, GRID_COLOR, ACCENT_COLOR = "#222222", "#d9d9d9", "#d55e00"
# Okabe and Ito's colors, which most color-blind people can tell apart.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#555555")
_MAX_LABEL_LENGTH = 28


class MissingFontWarning(UserWarning):
    """No installed font has a glyph for some character of a label."""


def get_or_create_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def get_colors(count: int) -> list[Any]:
    if count <= len(PALETTE):
        return list(PALETTE[:count])
    return [matplotlib.colormaps["turbo"](index / (count - 1)) for index in range(count)]


def format_label(value: object) -> str:
    text = escape_control_characters(str(value))
    return text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 1] + "…"


def _find_missing_glyphs(path: str, characters: frozenset[str]) -> frozenset[str]:
    font = font_manager.get_font(path)
    return frozenset(character for character in characters if not font.get_char_index(ord(character)))


@functools.cache
def _find_fallback_fonts(characters: frozenset[str]) -> tuple[list[str], frozenset[str]]:
    """Return installed fonts for the characters that the default lacks, and the characters that none has."""
    families = []
    # matplotlib's own list is cached, and would miss a font that was installed after the warning below.
    for path in sorted(font_manager.findSystemFonts()):
        with contextlib.suppress(RuntimeError, OSError, NotImplementedError):
            if characters and (remaining := _find_missing_glyphs(path, characters)) != characters:
                font_manager.fontManager.addfont(path)
                families.append(font_manager.get_font(path).family_name)
                characters = remaining
    return families, characters


def get_text_properties(texts: Iterable[str]) -> dict[str, Any]:
    """Return the properties that render `texts` literally, with no dollar sign starting a formula."""
    missing_glyphs = _find_missing_glyphs(
        font_manager.findfont(font_manager.FontProperties()), frozenset("".join(texts))
    )
    families, missing = _find_fallback_fonts(missing_glyphs) if missing_glyphs else ([], missing_glyphs)
    if missing:
        warnings.warn(
            f"No installed font can show {''.join(sorted(missing)[:8])}. For Chinese, Japanese or Korean, install "
            "Noto Sans CJK (on Debian and Ubuntu, the package fonts-noto-cjk).",
            MissingFontWarning,
            stacklevel=3,
        )
    return {"parse_math": False, "fontfamily": [*matplotlib.rcParams["font.family"], *families]}


def label_axes(ax: Axes, names: Iterable[object]) -> None:
    x, y = map(format_label, names)
    ax.set_xlabel(x, **get_text_properties([x]))
    ax.set_ylabel(y, **get_text_properties([y]))


def add_legend(ax: Axes, handles: list[Any], texts: list[str], **options: Any) -> None:
    # matplotlib omits an entry whose text starts with an underscore, so the texts are set afterward.
    legend = ax.legend(handles, ["entry"] * len(handles), frameon=False, **options)
    for entry, text in zip(legend.get_texts(), texts, strict=True):
        entry.set(text=text, **get_text_properties(texts))
