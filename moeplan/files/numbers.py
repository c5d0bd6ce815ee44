"""Reads the numbers in a table's cells, with a decimal point or a decimal comma."""

from collections.abc import Collection, Mapping

import polars as pl

from moeplan.files.keys import BLANKS

_FLAGS = {"1": 1.0, "true": 1.0, "yes": 1.0, "y": 1.0, "0": 0.0, "false": 0.0, "no": 0.0, "n": 0.0}
# For each decimal mark, the pattern of a number, with the thousands separators that go with that mark.
_PATTERNS = {
    mark: rf"^[+-]?(([1-9][0-9]{{0,2}}([{group}][0-9]{{2,3}})*[{group}][0-9]{{3}}|[0-9]+)([{mark}][0-9]*)?"
    rf"|[{mark}][0-9]+)(e[+-]?[0-9]+)?$"
    for mark, group in [(".", ", '"), (",", ". '")]
}


def parse_numbers(
    columns: Mapping[str, pl.Series], whole: Collection[str], delimiter: str
) -> dict[str, tuple[pl.Series, pl.Series]]:
    """Each column's values, and what is wrong with each cell. Both are null for a blank.

    `1,234` and `1.234` can be read in two ways. The file's other numbers decide which. If they do not, the
    columns in `whole` decide, since their numbers have no fraction. Otherwise such a cell is an error.
    """
    readings = {name: _both_readings(cells) for name, cells in columns.items()}
    point, comma = pl.col("point"), pl.col("comma")

    def marks_seen(names: Collection[str], is_point: pl.Expr, is_comma: pl.Expr) -> set[str]:
        tests = {".": is_point.any(), ",": is_comma.any()}
        return {mark for mark, test in tests.items() for name in names if readings[name].select(test).item()}

    seen = marks_seen(readings, point.is_not_null() & comma.is_null(), comma.is_not_null() & point.is_null())
    if not seen and delimiter == ",":  # a file with commas between its cells has points in its numbers
        seen = marks_seen(readings, (point != comma) & pl.col("text").str.contains(".", literal=True), pl.lit(False))
    seen = seen or marks_seen(whole, (point % 1 == 0) & (comma % 1 != 0), (comma % 1 == 0) & (point % 1 != 0))
    mark = seen.pop() if len(seen) == 1 else None
    return {name: _values_and_faults(table, mark, name in whole) for name, table in readings.items()}


def parse_flags(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """As `parse_numbers`, for one column of yes (1) or no (0)."""
    words = cells.str.to_lowercase().str.replace(r"[.,]0*$", "")
    values = words.replace_strict(_FLAGS, default=None, return_dtype=pl.Float64)
    unreadable = values.is_null() & ~words.is_in(BLANKS)
    return values, pl.select(pl.when(unreadable).then(pl.lit("which is neither yes nor no. Write 1 or 0."))).to_series()


def _both_readings(cells: pl.Series) -> pl.DataFrame:
    """Columns `text`, `point` and `comma`: each cell, and its value under either decimal mark."""
    plain = cells.cast(pl.Float64, strict=False)
    if plain.is_finite().sum() == cells.count():  # as programs write them, and much quicker
        text, point = pl.col("text"), pl.col("point")
        in_thousands = pl.when(text.str.contains(r"^[+-]?[1-9]\d{0,2}\.\d{3}$")).then((point * 1000).round())
        comma = pl.when(text.str.contains(".", literal=True)).then(in_thousands).otherwise(point)
        return pl.DataFrame({"text": cells, "point": plain}).with_columns(comma=comma)
    tidy = pl.col("tidy")

    def reading(mark: str) -> pl.Expr:
        digits = tidy.str.replace_all(rf"[^0-9e+\-{mark}]", "").str.replace(",", ".", literal=True)
        return pl.when(tidy.str.contains(_PATTERNS[mark])).then(digits.cast(pl.Float64, strict=False))

    tidied = cells.str.normalize("NFKC").str.to_lowercase().str.replace_many(["−", "’", "_"], ["-", "'", " "])
    return pl.DataFrame({"text": cells, "tidy": tidied.str.strip_prefix("'")}).select(
        pl.when(~tidy.is_in(BLANKS)).then("text"), point=reading("."), comma=reading(",")
    )


def _values_and_faults(readings: pl.DataFrame, mark: str | None, whole: bool) -> tuple[pl.Series, pl.Series]:
    text, point, comma = pl.col("text"), pl.col("point"), pl.col("comma")
    value = pl.coalesce(comma, point) if mark == "," else pl.coalesce(point, comma)
    fault = (
        pl.when(text.is_not_null() & ~value.is_finite().fill_null(False))
        .then(_fault("which is not a number. Write digits only, without a unit."))
        .when((point != comma) & (mark is None))
        .then(_fault("which may be a decimal or have a thousands separator. Drop the separator, or add a decimal."))
        .when((value % 1 != 0) & whole)
        .then(_fault("which is not a whole number. Round it, or drop its thousands separator."))
    )
    result = readings.select(value=pl.when(fault.is_null()).then(value), fault=fault)
    return result["value"], result["fault"]


def _fault(why: str) -> pl.Expr:
    return pl.lit(why, pl.Categorical)  # a quarter of a string's memory, in each row
