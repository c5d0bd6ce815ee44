"""Sizes past which input is refused at once. All lie well above real use."""

MAX_GPUS = 1_000_000
MAX_INSTANCE_GPUS = 4_096
MAX_EXPERTS = 8_192
MAX_LAYERS = 2_048
MAX_TOKENS = 100_000_000  # in one request
MAX_REQUESTS = 20_000_000  # in one trace or replay
MAX_SHARING_REQUESTS = 8_000_000  # in a trace with block ids or conversations
MAX_BLOCK_IDS = 25_000_000  # in one trace
MAX_COUNTS = 50_000_000  # in expert loads, over all windows
MAX_FILE_BYTES = 2**30
MAX_DOCUMENT_BYTES = 100 * 2**20  # of loads or requests in one JSON value
MAX_NESTING = 64  # levels in a JSON, TOML or YAML document
