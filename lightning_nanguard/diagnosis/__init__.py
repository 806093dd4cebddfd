"""Finding the cause of a bad step by replaying it. Findings are records, which ``reporting`` puts into words."""
