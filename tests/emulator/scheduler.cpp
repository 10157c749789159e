// Runs a kernel's threads as fibers, and stops at the first thing that a GPU would punish.
//
// A warp runs alone until its next barrier, and the order of warps and blocks alternates, so that a missing barrier
// shows as a wrong result.
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

namespace {

constexpr int max_threads = 1024, stack_bytes = 128 << 10, max_shared = 64 << 10;
enum State { runnable, at_barrier, at_exchange, done };

struct Fiber {
  jmp_buf resume;
  bool started;
  State state;
  uint64_t offered, received;
  int lane_xor;
} fibers[max_threads];

// `owned` marks the bytes that belong to a view with gaps.
struct Region {
  const char *low, *high, *owned;
  int64_t writable;
};

const Region* regions;
int region_count, running;
jmp_buf scheduler, failure;
char message[200];
void (*kernel)(const void*);
const void* parameters;
alignas(16) char shared[2 * max_shared];

[[noreturn]] void fail(const char* what) {
  snprintf(message, sizeof message, "%s", what);
  _longjmp(failure, 1);
}

void pause_at(State state) {
  fibers[running].state = state;
  if (!_setjmp(fibers[running].resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    kernel(parameters);
    pause_at(done);
  }
}

}  // namespace

extern "C" {

struct { unsigned x, y; } threadIdx, blockIdx, blockDim;
char* emulated_shared = shared;

void emulated_access(const char* address, int bytes, bool writes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes) fail("misaligned access");
  for (const Region* r = regions; r < regions + region_count; ++r) {
    bool inside = address >= r->low && address + bytes <= r->high && (r->writable || !writes);
    if (inside && (!r->owned || !memchr(r->owned + (address - r->low), 0, bytes))) return;
  }
  fail(writes ? "write out of bounds" : "read out of bounds");
}

void emulated_barrier() { pause_at(at_barrier); }

uint64_t emulated_exchange(uint64_t bits, int lane_xor) {
  fibers[running].offered = bits;
  fibers[running].lane_xor = lane_xor;
  pause_at(at_exchange);
  return fibers[running].received;
}

// UBSan's checks end here too, in place of its runtime library.
#define UNDEFINED(name) void __ubsan_handle_##name() { fail("undefined behaviour: " #name); }
UNDEFINED(add_overflow) UNDEFINED(sub_overflow) UNDEFINED(mul_overflow) UNDEFINED(negate_overflow)
UNDEFINED(divrem_overflow) UNDEFINED(out_of_bounds) UNDEFINED(shift_out_of_bounds)

static void run_thread(int thread) {
  static char* stacks[max_threads];
  running = thread;
  threadIdx = {thread % blockDim.x, thread / blockDim.x};
  if (_setjmp(scheduler)) return;
  if (fibers[thread].started) _longjmp(fibers[thread].resume, 1);
  fibers[thread].started = true;
  if (!stacks[thread]) stacks[thread] = static_cast<char*>(malloc(stack_bytes));
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, stack_bytes};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

static void run_warp(int first, int lanes) {
  for (;;) {
    int exchanging = 0;
    for (int t = first; t < first + lanes; ++t) {
      if (fibers[t].state == runnable) run_thread(t);
      exchanging += fibers[t].state == at_exchange;
    }
    if (!exchanging) return;
    if (exchanging < 32) fail("a lane is missing from a shuffle");
    for (int t = first; t < first + 32; ++t) {
      fibers[t].received = fibers[t ^ fibers[t].lane_xor].offered;
      fibers[t].state = runnable;
    }
  }
}

static void run_block(int threads, bool backwards) {
  for (int waiting = threads; waiting;) {
    for (int t = 0; t < threads; ++t) fibers[t].state = runnable;
    for (int i = 0, warps = (threads + 31) / 32; i < warps; ++i) {
      int first = 32 * (backwards ? warps - 1 - i : i);
      run_warp(first, threads - first < 32 ? threads - first : 32);
    }
    waiting = 0;
    for (int t = 0; t < threads; ++t) waiting += fibers[t].state == at_barrier;
    if (waiting && waiting < threads) fail("a thread is missing from a barrier");
  }
}

// Returns null, or what went wrong.
const char* emulate(void (*function)(const void*), const void* packed, unsigned blocks, unsigned across, unsigned down,
                    int shared_bytes, const Region* memory, int memory_count, int backwards) {
  kernel = function, parameters = packed, regions = memory, region_count = memory_count;
  blockDim = {across, down};
  if (_setjmp(failure)) {
    for (Fiber& fiber : fibers) fiber.started = false;
    return message;
  }
  if (across * down > max_threads || shared_bytes > max_shared) fail("launch past CUDA's limits");
  memset(shared, 0xff, sizeof shared);
  for (unsigned i = 0; i < blocks; ++i) {
    blockIdx = {backwards ? blocks - 1 - i : i, 0};
    memset(shared, 0xff, shared_bytes);  // NaN in every float type
    run_block(across * down, (i + backwards) % 2);
  }
  for (int i = shared_bytes; i < int(sizeof shared); ++i)
    if (shared[i] != char(0xff)) fail("write past the shared memory");
  return nullptr;
}
}
