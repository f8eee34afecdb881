"""The slow tests that `.ci/run` leaves to `.ci/versions`, so that it ends within 25 minutes.

Each entry is a regular expression, which is searched for in a slow test's id. Nearly every match
compiles `accelerated_rprop` or `minimize` anew.
"""

import re

WHOLE_MODULES = [
    r"test_minimize(_calls|_derivatives|_models|_monitoring|_resume)?\.py",
    r"test_(accelerated|minibatch_training|plot|uncertainty)\.py",
    r"test_(distributed|hosts|meshes|sharding)\.py",
]

# The contract suite keeps `accelerated_rprop`, and these modules keep the other optimizers.
ACCELERATED_CASES = [
    r"test_(changing_loss|hard_runs|large_data)\.py.*\[.*accelerated",
    r"test_(other_settings|stress|wrappers)\.py.*\[.*accelerated",
    r"test_any_units\.py.*accelerated_in_turn",
    r"(every_loop|another_dtype|vmap_over_problems|unknown_keywords).*accelerated_in_turn",
]

# Each of these tests keeps at least one case.
FURTHER_CASES = [
    r"(strictest_modes|another_dtype)\[(accelerated|minibatch)_rprop-(?!mixed-True|bfloat16)",
    r"bounds_each_first_step\[150",
    r"every_draw_of_a_curve.*\[(?!Arrhenius|a year|peaks|decay from zeros)",
    r"direction_that_the_loss_ignores\[None",
    r"test_minimize_success\.py.*\[float64-?(default|adam|irprop|\])",
    r"(wall_of_a_valley.*parabola|among_many_parameters\[5000|zero_factorization_is_solved\[8)",
    r"boxes_of_minimize.*optimizer[13]",
    r"(sum_of_exponentials|infinite_slope_at_a_bound).*\[(?!default)",
    r"never_false.*default-(2-float64|8-float32|48)",
    r"(start_nearly_alike\w*\[float32|runs_into_the_faces\w*\[60)",
    r"straight_slopes.*\[100",
    r"ahead_of_a_fresh_one.*(large-free|small-bounded)",
    r"corrupted_leaf.*bounded",
]

LONG_RUNS = [
    r"test_notebook",
    r"long_crawl_among_faces",
    r"test_python_blocks\[(fitting|minimize)",
    r"programs_in_its_docs.*(api|large-data)",
    r"a_nearby_face_hides_no_valley",
]

PATTERN = re.compile("|".join(WHOLE_MODULES + ACCELERATED_CASES + FURTHER_CASES + LONG_RUNS))
