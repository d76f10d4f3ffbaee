#include "recorder/system/workers.h"

#include <fcntl.h>
#include <pthread.h>

#include "common/io.h"

#define TASKS_MAX 256
#define TASKS_PER_DEVICE_MAX 96 // so that one hung file system cannot occupy all threads
#define STACK_BYTES (256 * KIB)

int workers_init(struct workers *w)
{
	return pipe2(w->done_fds, O_CLOEXEC) < 0 ? -errno : 0;
}

static void *run_task(void *argument)
{
	struct task *task = argument;
	task->run(task);
	write_all(task->done_fd, &task, sizeof(task));
	return NULL;
}

int workers_start(struct workers *w, struct task *task)
{
	size_t device_task_count = 0;
	vec_foreach(other, &w->running)
		device_task_count += (*other)->device == task->device;
	if (w->running.count >= TASKS_MAX || device_task_count >= TASKS_PER_DEVICE_MAX ||
	    vec_reserve(&w->running, 1) < 0)
		return -EBUSY;

	pthread_t thread;
	pthread_attr_t attributes;
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, STACK_BYTES);
	pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
	task->done_fd = w->done_fds[1];
	int error = pthread_create(&thread, &attributes, run_task, task);
	pthread_attr_destroy(&attributes);
	return error ? -EBUSY : vec_push(&w->running, task);
}

void workers_collect(struct workers *w)
{
	struct task *done[64];
	ssize_t size = read(w->done_fds[0], done, sizeof(done));
	for (ssize_t i = 0; i < size / (ssize_t)sizeof(done[0]); i++) {
		vec_foreach(running, &w->running)
			if (*running == done[i])
				*running = w->running.items[--w->running.count];
		done[i]->finish(done[i]);
	}
}
