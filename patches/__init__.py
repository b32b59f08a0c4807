"""The patch series. `series` gives the order; each other module declares one `PATCH`."""
