"""The picture of held_out.py: each optimizer's held-out loss over AdamW's, by problem."""

import matplotlib.pyplot as plt

MARKERS = "osD^vP*"


def save(losses, path):
    """`losses` has, for each problem, every optimizer's final held-out loss by name."""
    figure, ax = plt.subplots(figsize=(8, 3), layout="constrained")
    names = [name for name in next(iter(losses.values())) if name != "AdamW"]
    for place, (name, marker) in enumerate(zip(names, MARKERS)):
        ratios = [each[name] / each["AdamW"] for each in losses.values()]
        # A small offset keeps equal results apart.
        rows = [row + (place - len(names) / 2) / 12 for row in range(len(losses))]
        ax.plot(ratios, rows, marker, label=name, markersize=9 if name == "minibatch_rprop" else 5)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set_yticks(range(len(losses)), list(losses))
    ax.invert_yaxis()
    ax.set_xlabel("held-out loss over tuned AdamW's (lower is better)")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
