"""The picture of speed.py: a bar for each headline speed."""

import matplotlib.pyplot as plt

TICKS = {1 / 16: "1/16", 1 / 8: "1/8", 1 / 4: "1/4", 1 / 2: "1/2", 1: "1", 2: "2", 4: "4", 8: "8"}


def save(speeds, path):
    """`speeds` has the peer's time over ours, by what was timed."""
    names = sorted(speeds, key=speeds.get)
    figure, ax = plt.subplots(figsize=(8, 1 + 0.3 * len(names)), layout="constrained")
    colours = ["tab:blue" if speeds[name] >= 1 else "tab:orange" for name in names]
    bars = ax.barh(names, [speeds[name] - 1 for name in names], left=1, color=colours)
    ax.bar_label(bars, [f"{speeds[name]:.2g}" for name in names], padding=3)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlim=(1 / 30, 20), xlabel="speed over the peer in brackets")
    ax.set_xticks(list(TICKS), TICKS.values())
    ax.minorticks_off()
    figure.savefig(path, dpi=110)
