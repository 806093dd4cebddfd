"""Where a Trainer's incident files go by default."""

import os

from lightning_nanguard._compat.lightning import Trainer, is_a


def default_folder(trainer: Trainer) -> str:
    """Return ``nanguard/`` in the run's own log folder. Every rank must ask, since rank 0 answers for all."""
    log_dir = trainer.log_dir or trainer.default_root_dir
    logger = trainer.logger
    if is_a(logger, "MLFlowLogger", "WandbLogger"):  # their log_dir is shared by all runs
        if trainer.is_global_zero:
            logger.experiment  # noqa: B018  (this starts the run, which gives it its name and version)
            log_dir = os.path.join(log_dir, str(logger.name), str(logger.version))
        log_dir = trainer.strategy.broadcast(log_dir)
    return os.path.join(log_dir, "nanguard")
