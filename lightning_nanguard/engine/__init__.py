"""The life of an optimizer step. This is the only owner of the order of things.

An ``Update`` holds one step's *window*, the micro-batches whose gradients it uses, and moves through these states::

    COLLECTING -> MEASURED -> ALLOWED -> APPLIED
        ^             |
        |             v
        +- retry -- VETOED -> DROPPED

Setting the gradients to ``None`` would be no skip: that crashes a GradScaler and clipping by value, and LBFGS still
moves. So a veto leaves the optimizer's code, and the step is undone before a weight average can absorb it.

These records lead from a bad step to its incident:

- ``MicroBatch``: a batch's copy, random state, losses and norms, from the ``Recorder``.
- ``Reading``: one step's figures on the CPU, from the check.
- ``Failure`` and ``Poison``: what is wrong with a step, or with the state that outlives it, which no skip can cure.
- ``Scene``: all that is needed to run a step again, from the ``Examiner``, an ``Evaluation`` or a bundle.
- ``Request`` and ``Attempt``: how a replay differs, and what it showed.
- ``Diagnosis``: the finding, rows, cause and patch, from the ``Investigator``.
- ``Remedy`` and ``Plan``: what a ``Repair`` proposes, and what the ``Policy`` decides.
- ``Case``: all of these for one bad step. ``reporting/wording.py`` turns it into the public ``Incident``.
"""
