// Asynchronous writes and syncs through an io_uring that is restricted to those operations. Falls
// back to synchronous system calls where io_uring is disabled.
//
// Each slot holds one file and at most one request. All calls must come from one thread.
#pragma once

#include <liburing.h>

#include "common/base.h"

enum {
	ASYNC_IO_SLOTS = 11
};

struct async_io_request {
	int fd;
	const uint8_t *bytes; // NULL for a sync; must stay valid until the request is reaped
	size_t size;
	uint64_t offset;
};

// Returns the number of bytes written, or a negative errno. -EINPROGRESS: call it again later.
typedef int async_io_backend(const struct async_io_request *request);

struct async_io {
	struct io_uring ring;
	async_io_backend *backend; // NULL when io_uring is used
	struct async_io_slot {
		struct async_io_request request;
		bool busy;
	} slots[ASYNC_IO_SLOTS];
};

// A non-NULL `backend` replaces the real I/O, for tests.
void async_io_init(struct async_io *io, async_io_backend *backend);
void async_io_deinit(struct async_io *io);

// Assigns `fd` to the idle `slot`, or clears the slot if `fd` is -1. The caller retains ownership
// of `fd`.
int async_io_set_file(struct async_io *io, unsigned slot, int fd);

void async_io_submit(struct async_io *io, unsigned slot, const uint8_t *bytes, size_t size,
		     uint64_t offset);

// Stores the slot and result of one completed request. Returns false if none has completed.
bool async_io_reap(struct async_io *io, unsigned *ret_slot, int *ret_result);

// Blocks until a request may have completed. Returns false if none is in flight.
bool async_io_wait(struct async_io *io);
