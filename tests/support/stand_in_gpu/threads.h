enum { MAX_THREADS = 1024, MAX_SHARED_BYTES = 48 * 1024 }; /* in a block */

typedef void (*thread_body)(void **parameters);

/* Run every thread of every block. Return 0 if threads waited for others that never came, or wrote just past
   the shared memory. */
int run_grid(thread_body body, void **parameters, unsigned blocks, unsigned block_x, unsigned block_y,
             unsigned shared_bytes);
