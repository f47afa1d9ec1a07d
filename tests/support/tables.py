"""Build the text of small tables."""

import polars as pl


def to_csv(**columns):
    return pl.DataFrame(columns).write_csv()
