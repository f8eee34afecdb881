import rpropx

optimizer = rpropx.irprop_minus(0.01, 0.5, 1.2, min_step_size=1e-6, max_step_size=50.0)
