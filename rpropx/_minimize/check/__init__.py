"""The check behind `success`: is the best point a local minimum, as far as its noise can tell?

A small gradient proves nothing. It depends on the units, and it is small on the wall of a narrow
valley, on a saddle and on a plateau. So the check builds a quadratic model from probes:

1. `noise` moves the point by a few units in the last place, to see what the loss cannot resolve.
2. `directions` and `line` probe along mutually conjugate directions, each one as far as it takes
   for the loss to curve up clear of that noise. Conjugacy keeps a direction on the valley floor.
3. `plateau` looks far along any coordinates that the loss does not respond to.
4. `newton` evaluates the model's minimum.

`stages` leads a check through these, `state` has what it knows, and `faces` what bounds change.

The point passes if the model promises no fall beyond the noise, and no probe found one.

Only values and gradients are used. The check never calls the loss: it names its next probe, and is
told the outcome. That lets the loop evaluate steps and probes in one place, compiled once.
"""
