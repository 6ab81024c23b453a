"""Support for tests and benchmarks that drive the real runner without processes."""
