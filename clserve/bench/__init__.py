"""Benchmarks layers and models against other libraries, after checking that their results agree."""
