"""The numbers that the convolution's plans are tuned by. None of them changes what is computed."""

from typing import NamedTuple

MOST_FEW_TAPS = 4  # with more, a thread takes half as many channels

# kernels/causal_conv1d.cuh, whose threads walk along time
CHANNELS = 4  # of a thread
FORWARD_LENGTH, BACKWARD_LENGTH = 32, 64  # tokens of a piece
MOST_FITTED_LENGTH = 6 * BACKWARD_LENGTH  # where backward's pieces are made longer to fill the last wave
STEPS_TO_START = 8  # what starting a piece costs, counted in tokens
FORWARD_IN_FLIGHT, BACKWARD_IN_FLIGHT = 8, 6  # tokens that a thread loads ahead
CRAMPED_IN_FLIGHT = 4  # the same, where a token takes more registers than one load of ROOMY_TOKEN_BYTES does
ROOMY_TOKEN_BYTES = 8
PLAIN_THREADS = 64  # of a block that has no sums
FORWARD_RESIDENT, BACKWARD_RESIDENT = 768, 384  # threads on a multiprocessor
SHORT_HISTORY = 32  # a longer one gets a launch of its own

# kernels/conv_step.cuh
STEP_TOKENS, STEP_HISTORY = 4, 8  # at most. Each pair of lengths is a kernel of its own
STEP_WIDE_FROM = 1 << 18  # a step is wide from this many sequences times channels on,
STEP_WIDE_ENTRIES = 6  # if its history and its tokens together are no longer than this
STEP_CHANNELS, STEP_WIDE_CHANNELS = 2, 4  # of a thread
STEP_THREADS, STEP_WIDE_THREADS = 64, 128  # of a block
STEP_ACROSS = 64  # threads of a block that share a sequence; the others find the same weights in the cache
STEP_RESIDENT = 512  # threads on a multiprocessor


# kernels/conv_along_time.cuh
class AlongTime(NamedTuple):
    channels: int  # of a thread
    lanes: int  # threads of a warp that follow each other in time
    warps: int  # warps of a block that do
    threads: int  # of a block
    in_flight: int  # runs that a thread loads together
    length: int  # tokens of a piece
    resident: int  # threads on a multiprocessor


ALONG_TIME_FROM = 16  # tokens
TIME_FORWARD = AlongTime(1, 32, 1, 128, 2, 512, 1536)  # all arrays have time adjacent
TIME_BACKWARD = AlongTime(1, 32, 1, 128, 2, 4096, 768)
WHOLE_RUNS_BACKWARD = AlongTime(1, 32, 1, 128, 4, 4096, 512)  # the same, where no sequence ends inside a run
MIXED_FORWARD = AlongTime(4, 4, 4, 256, 1, 512, 768)  # some have the channels adjacent
MIXED_BACKWARD = AlongTime(2, 4, 2, 128, 1, 512, 640)
LEAST_RUN = 4  # tokens
CRAMPED_RESIDENT = 512  # at most, where long runs, many taps or `sequence_ids` take more registers

# kernels/conv_history.cuh
HISTORY_THREADS = 256  # of a block
HISTORY_BLOCKS = 2  # on a multiprocessor
HISTORY_IN_FLIGHT = 4  # rows that a thread loads together; twice as many if each takes a single register
HISTORY_BYTES = 512  # of a row that a block takes
HISTORY_IN_PLACE_BYTES = 64  # the same in place, where a block must take all rows, so that there are enough blocks
