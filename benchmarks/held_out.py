"""Held-out loss of `minibatch_rprop`, at its defaults, against five tuned peers.

On the first seed, each peer gets the rate with the lowest final held-out loss, from a grid that
grows until that rate has a neighbour on each side, and then the best of three weight decays.
Figures are medians over the seeds. Run: python benchmarks/held_out.py --half both --cache DIR
"""

import functools
import time

import held_out_figure
import jax
import jax.numpy as jnp
import numpy as np
import optax
import options
import table
from cache import cached
from peers.rates import Setting, search
from peers.stochastic import PEERS, Peer
from problems.learning import TASKS, Scores

import rpropx

WEIGHT_DECAYS = (0.0, 0.01, 0.1)
STRETCHES = 20  # A run stops this many times, so that it can be scored along the way.
OURS = {
    "minibatch_rprop": Peer(lambda *_: rpropx.minibatch_rprop()),
    "basis=False": Peer(lambda *_: rpropx.minibatch_rprop(basis=False)),
}


class Trainer:
    """One optimizer on one task. All its settings and seeds share a compilation."""

    def __init__(self, task, peer):
        self.task, self.peer = task, peer
        self.start, self.stretch = jax.jit(self._start), jax.jit(self._stretch)
        self.scores = jax.jit(lambda params, state: task.scores(peer.evaluated(state, params)))

    def _start(self, key, setting):
        params = self.task.init(key)
        return params, self.peer.make(*setting, self.task.steps).init(params)

    def _stretch(self, carry, key, setting):
        task, optimizer = self.task, self.peer.make(*setting, self.task.steps)

        def step(carry, inputs):
            params, state = carry
            updates, state = optimizer.update(jax.grad(task.loss)(params, *inputs), state, params)
            return (optax.apply_updates(params, updates), state), None

        steps, (rows_key, noise_key) = task.steps // STRETCHES, jax.random.split(key)
        rows = jax.random.randint(rows_key, (steps, task.batch), 0, task.rows)
        return jax.lax.scan(step, carry, (rows, jax.random.split(noise_key, steps)))[0]

    def run(self, seed, rate=0.0, decay=0.0, scored=1):
        """The scores after the last `scored` stretches, and the CPU seconds of a whole run."""
        first, *keys = jax.random.split(jax.random.key(seed), STRETCHES + 1)
        setting = jnp.array([rate, decay], "float32")
        carry, curve, seconds = self.start(first, setting), [], []
        for done, key in enumerate(keys, start=1):
            began = time.process_time()
            carry = jax.block_until_ready(self.stretch(carry, key, setting))
            seconds.append(time.process_time() - began)
            if done > STRETCHES - scored:
                curve.append(np.array(self.scores(*carry)))
        # The median leaves the compilation out.
        return Scores(*np.transpose(curve)), STRETCHES * np.median(seconds)


def medians(runs):
    curves, seconds = zip(*runs)
    return {"scores": np.median(curves, 0), "seconds": np.median(seconds)}


def tuned(task, peer, seeds):
    run = functools.cache(Trainer(task, peer).run)

    def final_loss(rate, decay):
        return np.nan_to_num(run(0, rate, decay)[0].held_out_loss[-1], nan=np.inf)

    grid = [Setting(rung, cosine=True, budget=task.steps) for rung in peer.first_rungs]
    rate = search(lambda setting: final_loss(setting.rate, 0.0), grid)[0].rate
    decay = min(WEIGHT_DECAYS, key=lambda decay: final_loss(rate, decay))
    return medians(run(seed, rate, decay) for seed in range(seeds)) | dict(rate=rate, decay=decay)


def untuned(task, peer, seeds):
    trainer = Trainer(task, peer)
    return medians(trainer.run(seed, scored=STRETCHES) for seed in range(seeds))


def row(name, result, adamw):
    """The final scores. For a whole curve, also when it first reached AdamW's held-out loss."""
    scores = Scores(*result["scores"])
    cells = [f"{column[-1]:.4g}".replace("nan", "") for column in scores]
    if "rate" in result:
        return table.row(f"{name} ({result['rate']:.1g}, {result['decay']:g})", *cells, "", "")
    [reached] = np.nonzero(scores.held_out_loss <= final_held_out_loss(adamw))
    if not reached.size:
        return table.row(name, *cells, "never", "never")
    share = (reached[0] + 1) / STRETCHES
    return table.row(name, *cells, share, share * result["seconds"] / adamw["seconds"])


def final_held_out_loss(result):
    return Scores(*result["scores"]).held_out_loss[-1]


def race(name, arguments):
    """Print one task's table, and return each optimizer's final held-out loss."""
    task, seeds = TASKS[name].make(), arguments.seeds
    results = {
        label: cached(
            arguments.cache, f"{name}-{label}-{seeds}", functools.partial(tuned, task, peer, seeds)
        )
        for label, peer in PEERS.items()
    }
    if not arguments.peers_only:
        # The cache may hold the seconds of another machine, or of a busier hour.
        adamw = results["AdamW"]
        _, seconds = Trainer(task, PEERS["AdamW"]).run(0, adamw["rate"], adamw["decay"])
        results["AdamW"] = adamw | {"seconds": seconds}
        results |= {label: untuned(task, peer, seeds) for label, peer in OURS.items()}
    titles = "training loss", "held-out loss", "accuracy", "steps / AdamW's", "seconds / AdamW's"
    print(table.header(f"{name}, {task.steps} steps (rate, decay)", *titles))
    for label, result in results.items():
        print(row(label, result, results["AdamW"]))
    print(flush=True)
    return {label: final_held_out_loss(result) for label, result in results.items()}


def main():
    parser = options.parser(__doc__)
    options.add_choice_of_problems(parser)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", help="a file for the figure of the last half")
    arguments = parser.parse_args()
    print(table.machine(), "\n")
    for half, names in options.chosen_problems(parser, arguments, TASKS).items():
        losses = [race(name, arguments) for name in names]
        ratios = [[loss / each["AdamW"] for loss in each.values()] for each in losses]
        print(table.header(f"{half}: held-out loss / AdamW's", *losses[0]))
        for name, cells in zip(names, ratios):
            print(table.row(name, *cells))
        print(table.row("**geometric mean**", *table.geometric_mean(ratios)), "\n")
        if arguments.plot:
            held_out_figure.save(dict(zip(names, losses)), arguments.plot)


if __name__ == "__main__":
    main()
