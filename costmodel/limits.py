"""Sizes past which input is refused at once. All lie well above real use."""

MAX_GPUS = 1_000_000
MAX_INSTANCE_GPUS = 4_096
MAX_EXPERTS = 8_192
MAX_LAYERS = 2_048
MAX_TOKENS = 100_000_000  # in one request
MAX_REQUESTS = 20_000_000  # in one trace or replay
MAX_FILE_BYTES = 2**30
MAX_NESTING = 64  # levels in a JSON, TOML or YAML document
