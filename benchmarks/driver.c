/* A stand-in for libcuda.so.1, with two cards. Memory is the host's, and a launch is only written down.
   Any function that is not here succeeds and does nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uintptr_t handle;
enum { CONTEXT = 0x100 }; /* a card's context is this plus its number */
static __thread handle stack[64];
static __thread int depth;
static handle handles = 0x1000;

/* The last launch. A test sets `wanted` to the number of parameters that it would like to see. */
struct { int64_t launches, card, grid, block, stream, wanted, parameters[512]; } last;

static int launched(unsigned grid, unsigned block, handle stream, int64_t **parameters) {
    if (!stack[depth]) return 201; /* CUDA_ERROR_INVALID_CONTEXT */
    last.launches++, last.card = stack[depth] - CONTEXT, last.grid = grid, last.block = block, last.stream = stream;
    for (int at = 0; at < last.wanted; at++) last.parameters[at] = *parameters[at];
    return 0;
}
int cuLaunchKernel(handle f, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, handle stream, int64_t **parameters) { return launched(x, bx, stream, parameters); }
int cuLaunchKernelEx(struct { unsigned grid[3], block[3], shared; handle stream; } *config, handle f,
                     int64_t **parameters) { return launched(config->grid[0], config->block[0], config->stream, parameters); }

int cuInit(void) { return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *card, int number) { *card = number; return 0; }
int cuDeviceGetName(char *name, int size) { snprintf(name, size, "stand-in"); return 0; }
int cuDeviceGetUuid(char *uuid, int card) { memset(uuid, card, 16); return 0; }
int cuDeviceGetAttribute(int *value, int name) { *value = name == 75 ? 8 : name == 76 ? 0 : 1; return 0; } /* sm_80 */
int cuDevicePrimaryCtxRetain(handle *context, int card) { *context = CONTEXT + card; return 0; }
int cuCtxGetCurrent(handle *context) { *context = stack[depth]; return 0; }
int cuCtxSetCurrent(handle context) { stack[depth] = context; return 0; }
int cuCtxPushCurrent(handle context) { stack[depth += depth < 63] = context; return 0; }
int cuCtxPopCurrent(handle *context) { if (context) *context = stack[depth]; depth -= depth > 0; return 0; }
int cuCtxGetDevice(int *card) { *card = stack[depth] - CONTEXT; return stack[depth] ? 0 : 201; }
int cuStreamGetCtx(handle stream, handle *context) { return cuCtxGetCurrent(context); }
int cuMemGetInfo(size_t *spare, size_t *total) { *spare = *total = 1L << 34; return 0; }
int cuMemAlloc(void **memory, size_t size) { *memory = calloc(size, 1); return 0; }
int cuMemHostAlloc(void **memory, size_t size) { return cuMemAlloc(memory, size); }
int cuMemHostGetDevicePointer(void **memory, void *host) { *memory = host; return 0; }
int cuMemcpy(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }
int cuLibraryLoadData(handle *made) { *made = handles++; return 0; }
int cuKernelGetAttribute(int *value) { *value = 0; return 0; }
static int nothing(void) { return 0; }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    Dl_info self;
    dladdr(nothing, &self);
    if (!strncmp(name, "cuMemcpy", 8)) name = "cuMemcpy";
    if (!strcmp(name, "cuLibraryGetKernel") || !strcmp(name, "cuKernelGetFunction")) name = "cuLibraryLoadData";
    void *own = dlsym(dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD), name);
    *function = own ? own : nothing;
    if (found) *found = 0;
    return 0;
}
