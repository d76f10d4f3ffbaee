// Worker threads for tasks that may block on a file system, so that the event loop never blocks.
//
// Each task gets a dedicated thread: a file must be opened before its process exits, so tasks
// cannot be queued. Only the event loop calls these functions.
#pragma once

#include "common/vec.h"

// Embed this as the first member of a task's heap-allocated state.
struct task {
	void (*run)(struct task *task);	   // called on the worker thread
	void (*finish)(struct task *task); // called in the event loop; frees the task
	uint32_t device;		   // the device that the task may block on, or 0
	int done_fd;
};

struct workers {
	int done_fds[2]; // a pipe that carries pointers to completed tasks
	VEC(struct task *) running;
};

int workers_init(struct workers *w);

// -EBUSY: the total or per-device task limit is reached, or no thread can be created. The caller
// then retains ownership of `task`.
int workers_start(struct workers *w, struct task *task);

// Calls `finish` for completed tasks. Call it when `done_fds[0]` is readable; otherwise it blocks.
void workers_collect(struct workers *w);
