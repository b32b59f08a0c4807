"""Hardware, model and flags become a launch plan, and the plan becomes a process."""
