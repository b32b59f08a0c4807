"""The drafter's side of the worker: its passes, its picks and its model variants."""
