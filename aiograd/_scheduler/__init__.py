"""Where and when work runs, and how it stops."""
