"""The command-line options that the full-batch benchmarks share."""

import argparse

TUNING, SET_ASIDE = "tuning", "set-aside"


def parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cache", metavar="DIR", help="keep the peers' results in this folder")
    parser.add_argument(
        "--peers-only", action="store_true", help="run only the peers, as to fill the cache"
    )
    return parser


def add_choice_of_problems(parser):
    parser.add_argument("problems", nargs="*", help="the default is every problem of the half")
    parser.add_argument(
        "--half",
        choices=[TUNING, SET_ASIDE, "both"],
        default=TUNING,
        help="the default is the tuning half, so that the other is not seen by accident",
    )


def half_of(entry):
    return SET_ASIDE if entry.held_out else TUNING


def chosen_problems(parser, arguments, registry):
    """The names of the chosen problems, by half. A half without any is left out."""
    halves = [TUNING, SET_ASIDE] if arguments.half == "both" else [arguments.half]
    known = [name for name, entry in registry.items() if half_of(entry) in halves]
    if unknown := [name for name in arguments.problems if name not in known]:
        parser.error(f"--half {arguments.half} has no {unknown}. It has: {', '.join(known)}")
    names = arguments.problems or known
    by_half = {half: [name for name in names if half_of(registry[name]) == half] for half in halves}
    return {half: names for half, names in by_half.items() if names}
