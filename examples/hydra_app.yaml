trainer:
  _target_: lightning.Trainer
  max_epochs: 2
  callbacks:
    - _target_: lightning_nanguard.NaNGuard
      action: auto
