"""Small fits in float64, beside SciPy's BFGS and L-BFGS-B: NIST's regressions, and CUTEst.

nist_fits.py and cutest_race.py state the criteria. NIST's files are not in this repository: get the
27 .dat files for nonlinear regression from its Statistical Reference Datasets (StRD).

Run: python benchmarks/small_fits.py --nist FOLDER --cutest [--cache DIR]
"""

import cutest_race
import jax
import nist_fits
import options
import table
from problems import cutest, nist


def main():
    parser = options.parser(__doc__)
    parser.add_argument("--nist", metavar="FOLDER", help="fit the .dat files in this folder")
    parser.add_argument("--draws", type=int, default=1, help="of random units for NIST (default 1)")
    parser.add_argument(
        "--cutest",
        nargs="*",
        choices=cutest.NAMES,
        metavar="NAME",
        help="race on these problems, or on all of problems/cutest_names.txt",
    )
    arguments = parser.parse_args()
    if arguments.nist is None and arguments.cutest is None:
        parser.error("Give --nist FOLDER, --cutest, or both.")
    if arguments.draws < 0:
        parser.error("--draws must be at least 0.")

    jax.config.update("jax_enable_x64", True)
    print(table.machine(), "\n")
    common = dict(cache=arguments.cache, peers_only=arguments.peers_only)
    if arguments.nist is not None:
        nist_fits.report(nist.load(arguments.nist), arguments.draws, **common)
    if arguments.cutest is not None:
        cutest_race.report(arguments.cutest or cutest.NAMES, **common)


if __name__ == "__main__":
    main()
