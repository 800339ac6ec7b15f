"""Draw the time and the memory of each tool on each model.

python -m tests.benchmarks.chart COMPARE.json CHART.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot, ticker

STYLES = {
    "fnopt-unchecked": ("fnopt --no-verify", "#0072b2", "o", "none"),
    "fnopt": ("fnopt", "#0072b2", "o", "#0072b2"),
    "onnxsim": ("onnxsim", "#d55e00", "s", "none"),
    "onnxslim": ("onnxslim", "#009e73", "^", "none"),
    "onnxscript": ("onnxscript", "#cc79a7", "D", "none"),
    "ort-basic": ("ort-basic", "#555555", "|", "#555555"),
}


def draw(rows, target):
    models = list(dict.fromkeys(row["model"] for row in rows))
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fnopt", "font.size": 10})
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
    for panel, (key, title) in zip(panels, (("seconds", "Seconds"), ("peak_mb", "Peak megabytes")), strict=True):
        for tool, (label, colour, marker, fill) in STYLES.items():
            points = [(r[key], models.index(r["model"])) for r in rows if (r["tool"], r["verdict"]) == (tool, "ok")]
            panel.plot(*zip(*points, strict=True), marker, color=colour, markerfacecolor=fill, label=label, ms=7)
        panel.set(xscale="log", xlabel=f"{title}, on a log scale: less is better")
        panel.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
        panel.grid(color="#e4e4e4")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(models)), models)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(STYLES), frameon=False)
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
