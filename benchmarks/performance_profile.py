"""The picture of the race: the share of problems that each contender solves within a given cost."""

import matplotlib.pyplot as plt
import numpy as np
import race


def save(evaluations, path):
    """`evaluations` has, for each problem, every contender's evaluations to the target by name."""

    def fewest(prefix):
        return [min(n for name, n in row.items() if name.startswith(prefix)) for row in evaluations]

    def of(name):
        return [row[name] for row in evaluations]

    columns = {
        "accelerated_rprop": of("accelerated_rprop"),
        "Adam, best of six rates": fewest("adam"),
        "optax.lbfgs (L-BFGS-B if bounded)": of("lbfgs"),
        "SciPy L-BFGS-B": of("L-BFGS-B"),
        "irprop_plus": of("irprop_plus"),
        "optax.rprop": of("optax.rprop"),
    }
    costs = np.array(list(columns.values()), float)
    factors = np.geomspace(1, 32, 400)
    figure, ax = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for name, cost in zip(columns, np.where(costs > race.BUDGET, np.inf, costs / costs.min(0))):
        share = (cost[:, None] <= factors).mean(0)
        ax.plot(factors, share, label=name, linewidth=2.5 if name == "accelerated_rprop" else 1.3)
    ax.set(xscale="log", xlim=(1, 32), ylim=(0, 1.02), ylabel="share of problems solved")
    ax.set_xticks(2 ** np.arange(6), [f"{2**i}×" for i in range(6)])
    ax.minorticks_off()
    ax.set_xlabel("evaluations allowed, as a multiple of the fewest that any contender needed")
    ax.set_title(f"Performance profile on {len(evaluations)} problems set aside before tuning")
    figure.legend(loc="outside lower center", ncols=3, fontsize="small", frameon=False)
    figure.savefig(path, dpi=120)
