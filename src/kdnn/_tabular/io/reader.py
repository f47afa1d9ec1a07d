"""Read any file that holds a table. Its first bytes determine the format, whatever its name."""

import gzip
import io
import re
import sys
import zlib
from pathlib import Path

import chardet

from kdnn._tabular.io import typed_formats
from kdnn._tabular.io.delimited import read_delimited
from kdnn._tabular.io.table import TOO_LARGE_HINT, InputError, ReadOptions, Table
from kdnn._utils.memory import require_memory

STANDARD_INPUT = "-"

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_POINT_CLOUD_SIGNATURES = {
    "PLY": rb"ply\r?\n",
    "PCD": rb"(#.*\n)*(VERSION .*\n)?FIELDS .*\nSIZE ",
    "LAS": rb"LASF.{0,20}[\0\1]",
    "E57": rb"ASTM-E57",
    "OFF": rb"C?N?OFF\r?\n",
    "OBJ": rb"((#|mtllib |o |g |usemtl ).*\n|\s)*(v( +[-+\d.eE]+){3,7}\s+){3}",
    "STL": rb"solid .*\n\s*facet ",
    "VTK": rb"# vtk DataFile",
}
_ARFF_SIGNATURE = r"(?i)(%.*\n|\s)*+@relation\s"
_GZIP_BLOCK_BYTES = 1 << 26
# chardet's wrong results on small tables in legacy encodings scored up to 0.09, and Unicode scores 0.8 or more.
_MIN_ENCODING_CONFIDENCE = 0.1


def _decompress_gzip(source: str, data: bytes) -> bytes:
    output = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(data)) as file:
            while output.write(file.read(_GZIP_BLOCK_BYTES)):
                require_memory(4.0 * output.tell(), f"Unpacking {source}", TOO_LARGE_HINT)
    except OSError, EOFError, zlib.error:
        raise InputError(f"{source} is a gzip file that is damaged or cut short. Get it again.") from None
    return output.getvalue()


def _detect_encoding(source: str, data: bytes) -> str:
    result = chardet.detect(data, max_bytes=sys.maxsize, prefer_superset=False, no_match_encoding=None)
    if result["encoding"] is None:
        raise InputError(f"{source} is not a table that kdnn can read. Save it as CSV, .xlsx, .parquet or .npy.")
    if result["confidence"] < _MIN_ENCODING_CONFIDENCE and not data.isascii():
        line_number = next((number for number, line in enumerate(data.splitlines(), 1) if not line.isascii()))
        raise InputError(
            f"{source}, line {line_number} is not UTF-8, and there is too little text to detect its encoding. "
            "Name it with --encoding: cp1252 for Western Europe and America, cp1250, cp1251, gbk and so on."
        )
    return result["encoding"]


def _decode_text(source: str, data: bytes, encoding: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding).read().removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"--encoding {encoding} is unknown. Try utf-8, utf-16, cp1252 or gbk.") from None
    except UnicodeError as error:
        line_number = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"{source}, line {line_number} is not {encoding} text. Name its encoding with --encoding."
        ) from None


def read_table(path: str, options: ReadOptions) -> Table:
    source = "standard input" if path == STANDARD_INPUT else path
    if path != STANDARD_INPUT:
        require_memory(3.0 * Path(path).stat().st_size, f"Reading {source}", TOO_LARGE_HINT)
    data = sys.stdin.buffer.read() if path == STANDARD_INPUT else Path(path).read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = _decompress_gzip(source, data)
    if not data or data.isspace():
        raise InputError(f"{source} is empty.")
    for format_name, signature in _POINT_CLOUD_SIGNATURES.items():
        if re.match(signature, data[:4096]):
            raise InputError(
                f"{source} is a {format_name} point cloud or mesh, which kdnn does not read. "
                "Export its points as CSV or .npy, or load them in Python and use kdnn.KDTree."
            )
    if data.startswith(b"PAR1\x15"):
        return typed_formats.read_parquet(source, data, options)
    if data.startswith(b"\x93NUMPY"):
        return typed_formats.read_npy(source, data, options)
    if data.startswith(_WORKBOOK_SIGNATURES):
        from kdnn._tabular.io.excel import read_workbook

        return read_workbook(source, data, options)
    encoding = options.encoding or _detect_encoding(source, data)
    text = _decode_text(source, data, encoding)
    del data
    table = (typed_formats.read_arff if re.match(_ARFF_SIGNATURE, text) else read_delimited)(source, text, options)
    if not options.encoding and not encoding.lower().startswith(("ascii", "utf")) and not text.isascii():
        table.messages.insert(0, f"{source}: read as {encoding}; if its text looks wrong, pass --encoding")
    return table
