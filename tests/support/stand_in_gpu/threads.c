/* Runs the threads of a CUDA block as coroutines on one CPU thread.

   Each thread runs alone until it ends or must wait for others, at a barrier or a shuffle. That is as far apart as a
   GPU could let them drift, so a missing barrier gives a wrong result. Successive launches take the threads and blocks
   in opposite orders, so that a race shows whichever thread must win it. */
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "threads.h"

enum { WARP = 32, STACK_BYTES = 1 << 20, BUTTERFLY = 3, UNWRITTEN = 0xFF };
enum state { ENDED, READY, AT_BLOCK_BARRIER, AT_WARP_BARRIER, AT_SHUFFLE };

static struct thread {
    jmp_buf place; /* unlike `swapcontext`, a jump makes no system call */
    void *stack;
    enum state state;
    uint32_t mask; /* the lanes that it waits for */
    int32_t offered, received, partner; /* in a shuffle */
} threads[MAX_THREADS];

static jmp_buf scheduler;
static thread_body body;
static void **parameters;
static unsigned running, block, size_x, size_y, shared_size;

static void pause_at(enum state state, uint32_t mask) {
    threads[running].state = state;
    threads[running].mask = mask;
    if (!_setjmp(threads[running].place)) _longjmp(scheduler, 1);
}

/* What compiled kernels call, in place of NVVM's intrinsics. */
_Alignas(16) char stand_in_shared[MAX_SHARED_BYTES + 1]; /* one is enough, since blocks run one by one */
int stand_in_shared_size(void) { return shared_size; }
int stand_in_tid_x(void) { return running % size_x; }
int stand_in_tid_y(void) { return running / size_x; }
int stand_in_tid_z(void) { return 0; }
int stand_in_ntid_x(void) { return size_x; }
int stand_in_ntid_y(void) { return size_y; }
int stand_in_ntid_z(void) { return 1; }
int stand_in_ctaid_x(void) { return block; }
int stand_in_ctaid_y(void) { return 0; }
int stand_in_ctaid_z(void) { return 0; }
void stand_in_block_barrier(void) { pause_at(AT_BLOCK_BARRIER, 0); }
void stand_in_warp_barrier(uint32_t mask) { pause_at(AT_WARP_BARRIER, mask); }

int32_t stand_in_shuffle(uint32_t mask, int mode, int32_t value, int lane_bits) {
    if (mode != BUTTERFLY) abort();
    threads[running].offered = value;
    threads[running].partner = running ^ lane_bits;
    pause_at(AT_SHUFFLE, mask);
    return threads[running].received;
}

static void run_launches(void) {
    for (;;) {
        body(parameters);
        pause_at(ENDED, 0);
    }
}

/* Run a thread until it next pauses. */
static void resume(unsigned number) {
    struct thread *thread = &threads[running = number];
    if (_setjmp(scheduler)) return;
    if (thread->stack) _longjmp(thread->place, 1);

    static ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = thread->stack = malloc(STACK_BYTES);
    start.uc_stack.ss_size = STACK_BYTES;
    makecontext(&start, run_launches, 0);
    setcontext(&start);
}

/* Let a thread and the lanes in its mask go on, if they all wait for just each other. */
static int release_lanes(unsigned number, unsigned count) {
    enum state state = threads[number].state;
    uint32_t mask = threads[number].mask;
    unsigned first = number / WARP * WARP;
    if ((state != AT_WARP_BARRIER && state != AT_SHUFFLE) || !(mask >> number % WARP & 1)) return 0;
    for (unsigned lane = 0; lane < WARP; lane++) {
        struct thread *other = &threads[first + lane];
        if (!(mask >> lane & 1)) continue;
        if (first + lane >= count || other->state != state || other->mask != mask) return 0;
        if (state == AT_SHUFFLE && !(mask >> other->partner % WARP & 1)) return 0;
    }
    for (unsigned lane = 0; lane < WARP; lane++) {
        struct thread *other = &threads[first + lane];
        if (!(mask >> lane & 1)) continue;
        if (state == AT_SHUFFLE) other->received = threads[other->partner].offered;
        other->state = READY;
    }
    return 1;
}

static int all_are(enum state state, unsigned count) {
    for (unsigned number = 0; number < count; number++)
        if (threads[number].state != state) return 0;
    return 1;
}

static int run_block(unsigned count, int backward) {
    for (unsigned number = 0; number < count; number++) threads[number].state = READY;
    for (;;) {
        for (unsigned turn = 0; turn < count; turn++) {
            unsigned number = backward ? count - 1 - turn : turn;
            if (threads[number].state == READY) resume(number);
        }
        if (all_are(ENDED, count)) return 1;

        int released = all_are(AT_BLOCK_BARRIER, count);
        for (unsigned number = 0; released && number < count; number++) threads[number].state = READY;
        for (unsigned number = 0; number < count; number++) released |= release_lanes(number, count);
        if (!released) return 0;
    }
}

int run_grid(thread_body new_body, void **new_parameters, unsigned blocks, unsigned block_x, unsigned block_y,
             unsigned shared_bytes) {
    static int backward;
    backward = !backward;
    body = new_body;
    parameters = new_parameters;
    size_x = block_x;
    size_y = block_y;
    shared_size = shared_bytes;
    for (unsigned turn = 0; turn < blocks; turn++) {
        block = backward ? blocks - 1 - turn : turn;
        memset(stand_in_shared, UNWRITTEN, shared_bytes + 1);
        int finished = run_block(block_x * block_y, backward);
        int overran_shared_memory = stand_in_shared[shared_bytes] != (char)UNWRITTEN;
        if (finished && !overran_shared_memory) continue;
        for (unsigned number = 0; number < MAX_THREADS; number++) { /* some may be stuck in this kernel */
            free(threads[number].stack);
            threads[number].stack = NULL;
        }
        return 0;
    }
    return 1;
}
