"""Show a suite's result as text and as a plot."""

import itertools


def _cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def _by_case(rows):
    return [(case, list(group)) for case, group in itertools.groupby(rows, key=lambda row: row["case"])]


def show(name, result):
    for case, rows in _by_case(result.rows):
        columns = [column for column in rows[0] if column != "case"]
        print(f"\n{name}: {case}")
        for cells in [columns, *([_cell(row[column]) for column in columns if column in row] for row in rows)]:
            print(f"  {cells[0]:20}" + "".join(f"{cell:>17}" for cell in cells[1:]))
    print()
    for bar in result.bars:
        bound = "at least" if bar.at_least else "at most"
        print(f"{bar.verdict:7} {bar.name}: {_cell(float(bar.value))} ({bound} {bar.limit})")


def plot(name, result, path):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print(f"{name}: no plot, as matplotlib is not installed")
        return
    cases = _by_case(row for row in result.rows if "seconds" in row or "median" in row)
    columns = 2 if len(cases) > 1 else 1
    lines = -(-len(cases) // columns)
    figure = Figure(
        figsize=(6.5 * columns, lines * (1 + 0.25 * max(len(rows) for _, rows in cases))), layout="constrained"
    )
    for place, (case, rows) in enumerate(cases, 1):
        axes = figure.add_subplot(lines, columns, place)
        labels = [", ".join(filter(None, (row["tool"], row.get("run")))) for row in rows]
        values = [row.get("seconds") or row["median"] for row in rows]
        errors = [[abs(row.get(end, 0) - row.get("median", 0)) for row in rows] for end in ("low", "high")]
        colours = ["#0b7285" if "magicache" in label else "#adb5bd" for label in labels]
        axes.bar_label(axes.barh(labels, values, xerr=errors, color=colours), map(_cell, values), padding=3)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        axes.set(title=case, **({"xscale": "log", "xlabel": "seconds to the first result"} if name == "start" else {}))
        axes.margins(x=0.15)
    figure.savefig(path, dpi=80)
