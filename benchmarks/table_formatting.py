"""Formats result rows and their values as Markdown tables."""

from result_reader import format_source, load_merged_rows, load_results


def format_tables(suite, header, generate_cells):
    """Returns one table for each result file of `suite`, with the failed rows last.

    `generate_cells(rows)` yields the cells of each table line, from a file's successful rows.
    """
    tables = []
    for hardware, rows in load_results(suite, include_errors=True).items():
        source = format_source(hardware, rows)
        for row in rows.values():
            del row["version"]
        errors = [[label, row["error"]] for label, row in rows.items() if "error" in row]
        successful_rows = {label: row for label, row in rows.items() if "error" not in row}
        if body := [*generate_cells(successful_rows), *errors]:
            tables.append(_format_table(suite, header, body, source))
    return "\n\n".join(tables)


def format_merged_table(suite, header, generate_cells):
    """Returns one table for all result files of `suite`, with footnotes only if cells use them."""
    rows, source = load_merged_rows(suite)
    body = list(generate_cells(rows))
    has_footnote = "†" in str(body)
    return _format_table(suite, header, body, source if has_footnote else source.partition(";")[0])


def _format_table(suite, header, body, source):
    lines = [header, ["---"] * len(header), *body]
    text = "\n".join("| " + " | ".join(map(format_cell, cells)) + " |" for cells in lines)
    return f"{text}\n\n`measure.py {suite.replace('-', '_')}` {source}."


def format_cell(value):
    """Returns `value` as text: empty for `None`, and three significant digits for a float."""
    if value is None:
        return ""
    return f"{float(f'{value:.3g}'):g}" if isinstance(value, float) else str(value)


def format_count(count):
    """Returns `count` with three significant digits and a suffix, such as "1.25M"."""
    scale, suffix = (1e6, "M") if count >= 999_500 else (1e3, "k") if count >= 1e3 else (1, "")
    return format_cell(count / scale) + suffix


def format_ratio(row):
    """Returns the median throughput ratio of `row`, with its range."""
    return "{:.2f} ({:.2f} to {:.2f})".format(row["ratio"], *row["ratio_range"])


def format_roofline_fraction(throughput, row):
    """Returns `throughput` as a percentage of the roofline bound, or `None` if `row` has none."""
    roofline = row.get("roofline_per_second")
    return f"{throughput / roofline:.0%}" if roofline else None


def format_score(row):
    """Returns the score of `row`, with its confidence interval unless the bounds are equal."""
    digit_count = 1 if abs(row["score"]) > 2 else 2
    score, low, high = (f"{row[key]:.{digit_count}f}" for key in ("score", "low", "high"))
    return score if low == high else f"{score} ({low} to {high})"
