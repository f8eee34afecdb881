"""The slow tests that `.ci/run` leaves to `.ci/versions`, so that it ends within 25 minutes.

Each entry is a regular expression, which is searched for in a slow test's id. Most match further
cases of a test that keeps one, since each case compiles `accelerated_rprop` or `minimize` anew.
"""

import re

# Both models of `accelerated_rprop` together, where the test also runs the dense one alone.
BOTH_MODELS = [
    r"test_(any_units|hard_runs|hosts|large_data|meshes|minimize)\.py.*accelerated_in_turn",
    r"test_(other_settings|sharding|stress|wrappers)\.py.*accelerated_in_turn",
    r"(every_loop|another_dtype|vmap_over_problems|unknown_keywords).*accelerated_in_turn",
]

FURTHER_TYPES = [
    r"changing_loss.*\[float64-accelerated",
    r"(strictest_modes|another_dtype|endless_slope)\[accelerated_rprop-(?!mixed-True|bfloat16)",
    r"strictest_modes\[minibatch_rprop-(?!mixed-True)",
    r"leaves_the_box\[accelerated_rprop-(?!float32-\(|float16-None)",
    r"minimize_success.*\[float64-?(default|adam|irprop|\])",
    r"endless_slope.*accelerated_rprop-bfloat16",
    r"minimize\.py::test_half_precision\[float16",
    r"never_false.*default-(2-float64|8-float32|48)",
]

FURTHER_MESHES = [
    r"sharded_run_equals_one_device.*(None|rprop_minus|rprop_plus-|adpbp90a)",
    r"sharded_starts_of_minimize.*\[(auto|shard_map)",
    r"differ_only_in_a_closure\[(optimizer|validate)",
    r"minimize_without_a_mesh_context",
    r"test_distributed\.py",
]

FURTHER_CASES = [
    r"equinox\[False-accelerated",
    r"valley_across_the_axes\[(scalars|long axis)",
    r"badly_scaled_problems\[(?!brown)",
    r"bounds_each_first_step\[150",
    r"every_draw_of_a_curve.*\[(?!Arrhenius|a year|peaks|decay from zeros)",
    r"direction_that_the_loss_ignores\[None",
    r"with_respect_to_settings\[accelerated_limited",
    r"bounds_with_any_optimizer\[(?!accelerated_rprop|chain|lbfgs)",
    r"cholesky_factor_fails\[irprop",
    r"away_from_a_stationary_point.*options[1-3]",
    r"wall_of_a_valley.*parabola",
    r"among_many_parameters\[5000",
    r"zero_factorization_is_solved\[8",
    r"boxes_of_minimize.*optimizer[13]",
    r"callback_changes_no_step\[lbfgs",
    r"(one_array|cannot_be_trained|closed_form|frozen_entries|warm_start|one_call).*adam",
    r"ahead_of_a_fresh_one.*(large-free|small-bounded)",
    r"corrupted_leaf.*bounded",
    r"paths_of_other_shapes\[matrix",
    r"those_of_statsmodels\[(cpunish|fair)",
    r"shrinks_no_other_error\[columns1",
    r"test_any_start\[3",
    r"(hosts|meshes|large_data|wrappers|other_settings)\.py.*irprop_plus_full",
    r"(every_loop|unknown_keywords|compiles_nothing|flax_train_state)\w*\[accelerated_rprop",
    r"(lookahead|every_tenth_step|multisteps|mask_with|resampled_points).*accelerated_limited",
    r"singular_hessian_gives_nan.*\[False",
    r"(slope_changes|sum_of_exponentials|infinite_slope_at_a_bound|ordinary_float32).*\[(?!default)",
    r"a_pair_per_parameter\[tuple",
]

LONG_RUNS = [
    r"long_run_gains_from_the_dense_model",
    r"kept_state_is_as_good_as_a_fresh_one",
    r"weight_decay_from_elsewhere_in_a_long_run.*accelerated",
    r"ten_times_the_steps.*normalized",
    r"test_notebook\[(?!4_gaussian)",
    r"test_python_blocks\[fitting",
    r"a_nearby_face_hides_no_valley",
    r"start_nearly_alike.*float32",
    r"programs_in_its_docs.*(api|large-data)",
    r"a_pinn_whose_points_are_resampled",
]

PATTERN = re.compile(
    "|".join(BOTH_MODELS + FURTHER_TYPES + FURTHER_MESHES + FURTHER_CASES + LONG_RUNS)
)
