"""The numbers that the convolution's plans are tuned by. None of them changes what is computed."""

# kernels/causal_conv1d.cuh, whose threads walk along time
FORWARD_LENGTH = 32  # tokens of a piece
BACKWARD_LENGTH = 64
BACKWARD_THREADS = 384  # resident on a multiprocessor
STEPS_TO_START = 8  # what a piece costs beyond its tokens
SHORT_HISTORY = 32  # a longer one gets a launch of its own

# kernels/conv_step.cuh
STEP_TOKENS = 4  # at most; each count is a kernel of its own
STEP_HISTORY = 8  # at most, and likewise
STEP_CHANNELS = 2  # of a thread
STEP_WIDE_CHANNELS = 4  # the same, in a call with at least
STEP_WIDE_FROM = 1 << 18  # this many values in one token of each sequence
STEP_THREADS = 64  # of a block
STEP_WIDE_THREADS = 128
STEP_ACROSS = 64  # threads of a block that share a sequence; the others find the same weights in the cache

# kernels/conv_along_time.cuh
ALONG_TIME_FROM = 16  # tokens
# Each of these has the channels of a thread, the lanes and then the warps that follow each other in time, the threads
# of a block, the runs that a thread has in flight, the tokens of a piece, and the threads resident on a multiprocessor.
TIME_FORWARD = (1, 32, 1, 128, 2, 512, 1536)  # all arrays have time adjacent
TIME_BACKWARD = (1, 32, 1, 128, 2, 4096, 768)
WHOLE_RUNS_BACKWARD = (1, 32, 1, 128, 4, 4096, 512)  # the same, where no sequence ends inside a run
MIXED_FORWARD = (4, 4, 4, 256, 1, 512, 768)  # some have the channels adjacent
MIXED_BACKWARD = (2, 4, 2, 128, 1, 512, 640)

# kernels/conv_history.cuh
HISTORY_THREADS = 256
HISTORY_IN_FLIGHT = 4  # loads in flight
HISTORY_BYTES = 512  # of a row that a block takes
HISTORY_IN_PLACE_BYTES = 64  # the same, where a block must take all rows and so blocks would be few
