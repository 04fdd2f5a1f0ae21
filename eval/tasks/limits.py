"""How large an input may be. Each limit lies well above real use, so passing one points to a mistake."""

MAX_FIELD_CHARACTERS = 1_000_000
MAX_LABELS = 2_000
MAX_LABEL_CHARACTERS = 200
MAX_SHOTS = 2_048
MAX_CELLS = 100_000_000  # rows times columns of one table
MAX_DATA_BYTES = 2 << 30  # of one file, unpacked
MAX_TASK_FILE_BYTES = 256 << 10  # as saved, and again with its YAML aliases written out
