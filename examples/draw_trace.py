"""Draw a small trace from `Profiler.export_chrome_trace` as a picture. Needs `pip install matplotlib`.

python examples/remote_simulator.py --trace trace.json
python examples/draw_trace.py trace.json docs/remote_simulator.png
"""

import argparse
import json
from pathlib import Path

try:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch
except ImportError:
    raise SystemExit("draw_trace.py needs matplotlib; run: pip install matplotlib") from None

COLOURS = {"pass": "#d0d4da", "async node": "#9cc7ee", "node": "#c2410c"}


def draw(events, path):
    tracks = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    slices = [event for event in events if event["ph"] == "X"]
    rows = sorted({(each["pid"], each["tid"]) for each in slices})
    heights = {row: number + row[0] / 2 for number, row in enumerate(rows)}  # with a gap between tracks
    origin = min(each["ts"] for each in slices)
    length = (max(each["ts"] + each["dur"] for each in slices) - origin) / 1e3

    figure = Figure(figsize=(8, 1 + 0.18 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for each in slices:
        y, start, width = heights[each["pid"], each["tid"]], (each["ts"] - origin) / 1e3, each["dur"] / 1e3
        colour = COLOURS[each["cat"]]
        axes.barh(y, width, left=start, color=colour, edgecolor=colour, linewidth=0.8, zorder=1 + (width < length / 5))
        if width >= length / 5:
            axes.text(start + width / 2, y, each["name"], ha="center", va="center", size=7, parse_math=False)
    axes.set_yticks([min(y for row, y in heights.items() if row[0] == pid) for pid in tracks], tracks.values())
    axes.set(xlabel="milliseconds", xlim=(-length / 100, length * 1.01), ylim=(max(heights.values()) + 1, -0.3))
    axes.spines[["top", "right"]].set_visible(False)
    legend = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items()]
    figure.legend(handles=legend, loc="outside upper right", ncols=len(legend), frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    draw(json.loads(options.trace.read_text())["traceEvents"], options.picture)
