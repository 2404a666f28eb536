"""Sizes past which input is refused. Each is far above real use."""

MESSAGE_BYTES = 4 * 2**20
MODEL_BYTES = 8 * 2**30
POOL_BYTES = 2 * 2**30
STATE_BYTES = 2 * 2**30  # all that a method keeps, for the coordinator and the clients
PAYLOAD_BYTES = {
    **dict.fromkeys(["model", "base", "backbone", "update", "message"], MODEL_BYTES),
    **dict.fromkeys(["pool", "means"], POOL_BYTES),
    **dict.fromkeys(["state", "extras", "scores", "statistics"], STATE_BYTES),
}
MEAN_MAGNITUDE = 1e6
TENSOR_DIMENSIONS = 16
WORKERS = 4096
SITE_RECORDS = 100_000_000
TASK_CLIENTS = 10_000
ERROR_CHARACTERS = 2000
TABLE_COLUMNS = 10_000
TABLE_BYTES = 4 * 2**30
LINE_CHARACTERS = 2**22
SHEET_CELLS = 20_000_000
IMAGE_PIXELS = 8192**2
