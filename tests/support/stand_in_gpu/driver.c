/* A stand-in for libcuda.so.1, with two sm_90 cards whose memory is the host's.
   A launch runs on the CPU before it returns. Any driver function that is not here succeeds and does nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "threads.h"

typedef uintptr_t handle;
enum { SUCCESS = 0, INVALID_VALUE = 1, INVALID_CONTEXT = 201, LAUNCH_FAILED = 719 };
enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
enum { CARDS = 2, FIRST_CONTEXT = 0x100, MAX_DEPTH = 64, MAX_KERNELS = 4096 };

/* What the tests read. `Log` in driver.py has the same fields. */
struct {
    int64_t launches, copies, waits[CARDS];
    int64_t card, stream, blocks, block_x, block_y; /* of the last launch */
} stand_in_log;

/* Contexts. Each host thread has a stack of them, whose bottom entry means that it has none. */
static __thread handle contexts[MAX_DEPTH];
static __thread int depth;

static int current_card(void) { return contexts[depth] ? contexts[depth] - FIRST_CONTEXT : -1; }

int cuDevicePrimaryCtxRetain(handle *context, int card) { *context = FIRST_CONTEXT + card; return SUCCESS; }
int cuCtxGetCurrent(handle *context) { *context = contexts[depth]; return SUCCESS; }
int cuCtxSetCurrent(handle context) { contexts[depth] = context; return SUCCESS; }
int cuCtxGetDevice(int *card) { *card = current_card(); return *card < 0 ? INVALID_CONTEXT : SUCCESS; }
int cuStreamGetCtx(handle stream, handle *context) { return cuCtxGetCurrent(context); }

int cuCtxPushCurrent(handle context) {
    depth += depth < MAX_DEPTH - 1;
    contexts[depth] = context;
    return SUCCESS;
}

int cuCtxPopCurrent(handle *context) {
    if (context) *context = contexts[depth];
    depth -= depth > 0;
    return SUCCESS;
}

int cuCtxSynchronize(void) {
    if (current_card() < 0) return INVALID_CONTEXT;
    stand_in_log.waits[current_card()]++;
    return SUCCESS;
}

/* Cards. */
int cuDriverGetVersion(int *version) { *version = 13000; return SUCCESS; }
int cuDeviceGetCount(int *count) { *count = CARDS; return SUCCESS; }
int cuDeviceGet(int *card, int number) { *card = number; return SUCCESS; }
int cuDeviceGetName(char *name, int size) { snprintf(name, size, "stand-in"); return SUCCESS; }
int cuDeviceGetUuid(char *uuid, int card) { memset(uuid, card, 16); return SUCCESS; }

int cuDeviceGetAttribute(int *value, int name) {
    *value = name == CAPABILITY_MAJOR ? 9 : name == CAPABILITY_MINOR ? 0 : 1;
    return SUCCESS;
}

/* Memory. It starts as NaNs, so that a read of what was never written shows. */
int cuMemAlloc(void **memory, size_t size) { *memory = memset(malloc(size), 0xFF, size); return SUCCESS; }
int cuMemHostAlloc(void **memory, size_t size) { return cuMemAlloc(memory, size); }
int cuMemHostGetDevicePointer(void **memory, void *host) { *memory = host; return SUCCESS; }
int cuMemGetInfo(size_t *spare, size_t *total) { *spare = *total = 1L << 34; return SUCCESS; }

int cuMemcpy(void *to, void *from, size_t size) {
    if (current_card() < 0) return INVALID_CONTEXT;
    stand_in_log.copies++;
    memcpy(to, from, size);
    return SUCCESS;
}

/* Kernels. A handle indexes `host_code`, and a kernel that was given none does nothing. */
static thread_body host_code[MAX_KERNELS];
static handle last_handle;
static pthread_mutex_t one_launch_at_a_time = PTHREAD_MUTEX_INITIALIZER;

void stand_in_set_host_code(handle kernel, thread_body body) { host_code[kernel] = body; }

int cuLibraryLoadData(handle *library) { *library = ++last_handle; return *library < MAX_KERNELS ? SUCCESS : INVALID_VALUE; }
int cuLibraryGetKernel(handle *kernel, handle library) { *kernel = library; return SUCCESS; }
int cuKernelGetFunction(handle *function, handle kernel) { *function = kernel; return SUCCESS; }
int cuKernelGetAttribute(int *value) { *value = 0; return SUCCESS; }

int cuLaunchKernel(handle kernel, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, handle stream, void **parameters) {
    if (current_card() < 0) return INVALID_CONTEXT;
    unsigned threads = block_x * block_y;
    if (!blocks || !threads || threads > MAX_THREADS || grid_y * grid_z * block_z != 1) return INVALID_VALUE;
    if (shared_bytes > MAX_SHARED_BYTES) return INVALID_VALUE;

    pthread_mutex_lock(&one_launch_at_a_time);
    stand_in_log.launches++;
    stand_in_log.card = current_card();
    stand_in_log.stream = stream;
    stand_in_log.blocks = blocks;
    stand_in_log.block_x = block_x;
    stand_in_log.block_y = block_y;
    int finished = !host_code[kernel] || run_grid(host_code[kernel], parameters, blocks, block_x, block_y, shared_bytes);
    pthread_mutex_unlock(&one_launch_at_a_time);
    return finished ? SUCCESS : LAUNCH_FAILED;
}

struct launch_config { unsigned grid[3], block[3], shared_bytes; handle stream; };

int cuLaunchKernelEx(struct launch_config *config, handle kernel, void **parameters) {
    unsigned *grid = config->grid, *block = config->block;
    return cuLaunchKernel(kernel, grid[0], grid[1], grid[2], block[0], block[1], block[2], config->shared_bytes,
                          config->stream, parameters);
}

/* NVIDIA's bindings find every other function through this one. */
static int nothing(void) { return SUCCESS; }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    Dl_info self;
    dladdr(nothing, &self);
    if (!strncmp(name, "cuMemcpy", strlen("cuMemcpy"))) name = "cuMemcpy";
    void *own = dlsym(dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD), name);
    *function = own ? own : nothing;
    if (status) *status = SUCCESS;
    return SUCCESS;
}

int cuInit(void) { return SUCCESS; }
