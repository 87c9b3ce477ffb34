"""Limits on what the service accepts. The limits of the statistical model are in `learning.design`."""

MAX_BODY_BYTES = 2 * 1024 * 1024
MAX_PUBLIC_BODY_BYTES = 64 * 1024
"""For a request with a browser key."""
BODY_TIMEOUT_SECONDS = 10
MAX_BUFFERED_BODY_BYTES = 64 * 1024 * 1024
"""The total size of the partly received bodies in one worker."""
MAX_HEADER_BYTES = 64 * 1024
"""The request line and all headers, or all trailers."""
MAX_PIPELINED_REQUESTS = 2_000
"""The requests in one worker that have been parsed, and wait behind another on their connection."""
MAX_OBJECT_FIELDS = 256
"""Per JSON object, outside payloads."""
MAX_JSON_VALUES = 60_000
"""Per JSON body, outside payloads. A full reward batch with every field set has 45,000."""
MAX_PUBLIC_JSON_VALUES = 2_000
MAX_NAME_LENGTH = 100
MAX_ID_LENGTH = 256
MAX_PAYLOAD_BYTES = 16 * 1024
MAX_PAYLOAD_DEPTH = 32
MAX_EXPERIMENTS = 5_000
"""Each earlier run counts as an experiment, here and in the totals below."""
MAX_RUNS = 100
"""Per experiment. Stored keys depend on it: see `domain.runs`."""
MAX_TAGS = 20
MAX_TOTAL_VARIANTS = 50_000
MAX_TOTAL_CELLS = 500_000
"""Segments times variants, summed over all experiments."""
MAX_TOTAL_SETTINGS_BYTES = 48 * 1024 * 1024
"""The JSON of all experiments' payloads, descriptions, contexts, reward settings and variant ids."""
MAX_AUDIENCE_ATTRIBUTES = 20
MAX_AUDIENCE_BYTES = 32 * 1024
MAX_KEYS = 1_000
MAX_GOALS = 32
MAX_EXPERIMENTS_PER_CHOOSE = 100
MAX_EVENTS_PER_BATCH = 5_000
MAX_CANDIDATES_PER_BATCH = 500_000
"""The events of a batch, each counted once for every experiment that it may count in."""
MAX_REWARD_VALUE = 1e12
"""An exclusive bound on the absolute value of a reward."""
MAX_CLOCK_SKEW_SECONDS = 60
MAX_ALIASES_PER_UNIT = 100
MAX_LINK_TOKEN_SECONDS = 7 * 86_400
EARLIEST_IMPORT_TIME = 946_684_800
"""The start of 2000 in Unix seconds. An earlier time is a mistake, such as the zero value of a timestamp."""
MAX_FAILED_SIGN_INS_PER_MINUTE = 100
MAX_CONCURRENT_EXPORTS = 8
"""Per worker."""
