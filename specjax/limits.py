"""Every fixed limit on what a request may hold or cost. Each has a row in docs/limits.md."""

# Connections
HEADER_SECONDS = 20.0  # from a connection's opening, or a later request's first byte, to the end of the headers
BODY_SECONDS = 30.0  # of silence within a body
MIN_BODY_RATE = 4096  # bytes a second, on average, once those seconds have passed
KEEP_ALIVE_SECONDS = 75  # uvicorn's 5 equal those of httpx, so a connection could close just as it is reused
UNREAD_SECONDS = 300.0  # for which a client may read nothing of a reply that waits for it

# A body
MAX_BODY_BYTES = 16 * 2**20
MAX_UNPREPARED_BYTES = 512 * 2**20  # of all large bodies that are arriving or being prepared
MAX_DEPTH = 64
MAX_CONTAINERS = 2**17  # objects and lists
MAX_VALUES = 2**19  # of any kind, with the names of fields, but without token ids
MAX_BRACKETS = 2**20  # with those inside texts, as a call's arguments are JSON in a text
MAX_DIGITS = 400  # of an integer. The largest float has 309
MAX_RID_LENGTH = 256
MAX_VERSION_LENGTH = 256  # of `weight_version`, which every part of every reply holds

# Prompts
MAX_REQUESTS = 1024  # completions in one call
MAX_TOKENS = 2**22  # in all the prompts of one call
MAX_UNBROKEN = 2**18  # characters that can only be tokenised in one piece
MAX_TOKENIZE_CHARACTERS = 2**22  # /tokenize also counts texts that are too long for the model
MAX_TOKENIZE_BYTES = 6 * 2**20  # of UTF-8, which is what the time depends on
MAX_DETOKENIZE_TOKENS = 2**21
MAX_MESSAGES = 2**14
MAX_TOOLS = 1024
MAX_TEMPLATE_READS = 2**24  # of messages' fields. Some templates go through all the messages for each message
MAX_HISTORY_BYTES = 64 * 2**20  # a small body can refer to a large stored item many times

# Sampling parameters
MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024  # characters
MAX_STOP_IDS = 4096
MAX_BARRED = 64  # stop ids that min_new_tokens can hold back
MAX_SALT = 1024  # characters
MAX_BIASES = 1024
MAX_ARGUMENTS = 8  # of one logits processor
MAX_PREDICTION = 2**20  # characters or ids
MAX_CALL_OPTIONS = 2**21  # the items of predictions, stop ids and biases, summed over a call's prompts

# Grammars
MAX_GRAMMAR = 256 * 1024  # bytes
MAX_CALL_GRAMMARS = 2 * 2**20  # characters, in all the different grammars of one call
MAX_RULES = 1000  # the time to compile a chain of rules grows much faster than its length
MAX_OPTIONAL_PROPERTIES = 1024  # in one object of a schema. The time to compile them grows with their square
GRAMMAR_SECONDS_A_TOKEN = 0.05  # of processor time, on average. Most grammars take a thousandth of it
GRAMMAR_SPARE_SECONDS = 5.0  # by which a request's grammar may overrun that in any stretch of its output

# Replies. An entry is one logprob: a token's own, one of its likeliest, or one of `token_ids_logprob`.
MAX_LOGPROBS = 20
MAX_LOGPROB_IDS = 128
MAX_PROMPT_ENTRIES = 2**22  # of all the prompts of one call
MAX_OUTPUT_ENTRIES = 2**24  # of all its outputs
MAX_STREAMED_ENTRIES = 2**20  # in a stream, whose events are built whole: of the prompts, and of unsent output
MAX_ECHOED_TOKENS = 2**23  # of prompts that a reply repeats, once for each choice

# Images
MAX_PIXELS = 2**26  # of an image as it comes
MAX_ASPECT = 200  # its longer side over its shorter
MAX_IMAGE_BYTES = 2**32  # of the pixels of all open requests: a small file can be a large image
MAX_FETCHED_BYTES = 32 * 2**20  # this and the next are for all that one body asks to be fetched
FETCH_SECONDS = 10.0
MAX_REDIRECTS = 3
