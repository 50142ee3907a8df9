"""Real networks to test Smalti with, and the benchmarks that time it beside its peers."""
