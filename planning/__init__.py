"""From flags to a Job, before any weights are loaded."""
