"""Copy drafts: what followed a request's last tokens when they occurred before in it."""
