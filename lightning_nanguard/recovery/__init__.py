"""What happens to the run: the policy, undoing a step, and snapshots."""
