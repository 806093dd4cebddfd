trainer:
  max_epochs: 2
  callbacks:
    - class_path: lightning_nanguard.NaNGuard
      init_args:
        action: skip
        max_consecutive_skips: 20
