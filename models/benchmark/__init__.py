"""Times Smalti beside its peers, and checks its outputs in the same run."""
