#include "recorder/spool/async_io.h"

static int perform_sync_io(const struct async_io_request *request)
{
	ssize_t n = TEMP_FAILURE_RETRY(
		request->bytes ? pwrite(request->fd, request->bytes, request->size, request->offset)
			       : fdatasync(request->fd));
	return n < 0 ? -errno : n;
}

// Seccomp does not filter io_uring operations, so the ring gets an allow-list before it is enabled.
// liburing 2.3 does not export wrappers for the last two calls.
static int restrict_ring(struct io_uring *ring)
{
	static const struct io_uring_restriction allowed[] = {
		{ .opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_WRITE },
		{ .opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_FSYNC },
		{ .opcode = IORING_RESTRICTION_SQE_FLAGS_REQUIRED, .sqe_flags = IOSQE_FIXED_FILE },
		{ .opcode = IORING_RESTRICTION_REGISTER_OP,
		  .register_op = IORING_REGISTER_FILES_UPDATE },
	};
	int empty[ASYNC_IO_SLOTS];
	memset(empty, -1, sizeof(empty));
	return io_uring_register_files(ring, empty, ASYNC_IO_SLOTS)
		       ?: io_uring_register(ring->ring_fd, IORING_REGISTER_RESTRICTIONS, allowed,
					    ARRAY_SIZE(allowed))
		       ?: io_uring_register(ring->ring_fd, IORING_REGISTER_ENABLE_RINGS, NULL, 0);
}

void async_io_init(struct async_io *io, async_io_backend *backend)
{
	*io = (struct async_io){ .backend = backend ?: perform_sync_io };

	// Deferred completions do not interrupt the recorder's sleep.
	unsigned flags =
		IORING_SETUP_R_DISABLED | IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN;
	if (backend || io_uring_queue_init(ASYNC_IO_SLOTS, &io->ring, flags) < 0)
		return;
	if (restrict_ring(&io->ring) < 0)
		io_uring_queue_exit(&io->ring);
	else
		io->backend = NULL;
}

static bool has_busy_slot(const struct async_io *io)
{
	for (unsigned slot = 0; slot < ASYNC_IO_SLOTS; slot++)
		if (io->slots[slot].busy)
			return true;
	return false;
}

void async_io_deinit(struct async_io *io)
{
	if (io->backend)
		return;
	unsigned slot;
	int result;
	while (async_io_wait(io))
		async_io_reap(io, &slot, &result);
	io_uring_queue_exit(&io->ring);
	io->backend = perform_sync_io;
}

int async_io_set_file(struct async_io *io, unsigned slot, int fd)
{
	io->slots[slot].request.fd = fd;
	int r = io->backend ? 0 : io_uring_register_files_update(&io->ring, slot, &fd, 1);
	return MIN(r, 0);
}

void async_io_submit(struct async_io *io, unsigned slot, const uint8_t *bytes, size_t size,
		     uint64_t offset)
{
	struct async_io_slot *s = &io->slots[slot];
	assert(!s->busy);
	*s = (struct async_io_slot){ { s->request.fd, bytes, size, offset }, .busy = true };
	if (io->backend)
		return;

	// The submission queue has one entry per slot, so this cannot fail. The next
	// async_io_reap() submits the entry.
	struct io_uring_sqe *sqe = io_uring_get_sqe(&io->ring);
	if (bytes)
		io_uring_prep_write(sqe, slot, bytes, size, offset);
	else
		io_uring_prep_fsync(sqe, slot, IORING_FSYNC_DATASYNC);
	sqe->flags = IOSQE_FIXED_FILE;
	sqe->user_data = slot;
}

static bool reap_backend(struct async_io *io, unsigned *ret_slot, int *ret_result)
{
	for (*ret_slot = 0; *ret_slot < ASYNC_IO_SLOTS; ++*ret_slot) {
		const struct async_io_slot *s = &io->slots[*ret_slot];
		if (s->busy && (*ret_result = io->backend(&s->request)) != -EINPROGRESS)
			return true;
	}
	return false;
}

static bool reap_ring(struct async_io *io, unsigned *ret_slot, int *ret_result)
{
	struct io_uring_cqe *cqe;
	io_uring_submit_and_get_events(&io->ring);
	if (io_uring_peek_cqe(&io->ring, &cqe) < 0)
		return false;
	*ret_slot = cqe->user_data;
	*ret_result = cqe->res;
	io_uring_cqe_seen(&io->ring, cqe);
	return true;
}

bool async_io_reap(struct async_io *io, unsigned *ret_slot, int *ret_result)
{
	if (!has_busy_slot(io) ||
	    !(io->backend ? reap_backend : reap_ring)(io, ret_slot, ret_result))
		return false;
	io->slots[*ret_slot].busy = false;
	return true;
}

bool async_io_wait(struct async_io *io)
{
	if (!has_busy_slot(io))
		return false;
	if (!io->backend)
		io_uring_submit_and_wait(&io->ring, 1);
	return true;
}
