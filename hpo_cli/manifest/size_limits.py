"""Size limits that reject a pathological manifest early. All are far above real use."""

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # YAML nodes, with every alias expanded.
MAX_PARAMETERS = 1_000
MAX_POPULATION = 10_000
MAX_WORKERS = 4_096
MAX_OBJECTIVES = 4
