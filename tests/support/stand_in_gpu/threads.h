enum { MAX_THREADS = 1024 }; /* in a block */

typedef void (*thread_body)(void **parameters);

/* Run every thread of every block. Return 0 if some threads waited for others that never came. */
int run_grid(thread_body body, void **parameters, unsigned blocks, unsigned block_x, unsigned block_y);
