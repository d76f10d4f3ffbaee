// The worker threads. Tasks block on a semaphore, so that the test decides when each completes.
#include <pthread.h>
#include <semaphore.h>

#include "recorder/system/workers.h"
#include "tests/unit/unit.h"

enum {
	TASKS_MAX = 256,
	TASKS_PER_DEVICE_MAX = 96,
};

struct test_task {
	struct task task;
	sem_t may_complete;
	pid_t run_tid, finish_tid;
	int finish_count;
	struct test_task *next; // started when this task finishes
};

static struct workers workers;
static struct test_task tasks[TASKS_MAX + 1];
static bool thread_creation_fails;

DECLARE_WRAPPED(pthread_create);
int FAKE(pthread_create)(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
			 void *argument)
{
	return thread_creation_fails ? EAGAIN
				     : REAL(pthread_create)(thread, attributes, run, argument);
}

static int start_task(size_t index, uint32_t device)
{
	tasks[index].task.device = device;
	return workers_start(&workers, &tasks[index].task);
}

static void run_test_task(struct task *task)
{
	struct test_task *t = (struct test_task *)task;
	t->run_tid = gettid();
	TEMP_FAILURE_RETRY(sem_wait(&t->may_complete));
}

static void finish_test_task(struct task *task)
{
	struct test_task *t = (struct test_task *)task;
	t->finish_tid = gettid();
	t->finish_count++;
	if (t->next)
		assert_int_equal(start_task(t->next - tasks, task->device), 0);
}

static void complete_task(size_t index)
{
	sem_post(&tasks[index].may_complete);
	workers_collect(&workers);
	assert_int_equal(tasks[index].finish_count, 1);
}

static void complete_all_tasks(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(tasks); i++)
		sem_post(&tasks[i].may_complete);
	while (workers.running.count)
		workers_collect(&workers);
}

static int set_up(void **state)
{
	thread_creation_fails = false;
	for (size_t i = 0; i < ARRAY_SIZE(tasks); i++) {
		tasks[i] = (struct test_task){ { run_test_task, finish_test_task } };
		sem_init(&tasks[i].may_complete, 0, 0);
	}
	return workers_init(&workers);
}

static int tear_down(void **state)
{
	complete_all_tasks();
	vec_deinit(&workers.running);
	return close(workers.done_fds[0]) ?: close(workers.done_fds[1]);
}

static void test_task_runs_on_a_worker_and_finishes_on_the_caller(void **state)
{
	assert_int_equal(start_task(0, 0), 0);
	assert_int_equal(workers.running.count, 1);
	assert_int_equal(tasks[0].finish_count, 0);
	complete_task(0);
	assert_true(tasks[0].run_tid && tasks[0].run_tid != gettid());
	assert_int_equal(tasks[0].finish_tid, gettid());
	assert_int_equal(workers.running.count, 0);
}

static void test_blocked_task_does_not_delay_later_tasks(void **state)
{
	for (size_t i = 0; i < 3; i++)
		assert_int_equal(start_task(i, 1), 0);
	complete_task(1);
	complete_task(2);
	assert_int_equal(tasks[0].finish_count, 0);
	assert_int_equal(workers.running.count, 1);
	assert_ptr_equal(workers.running.items[0], &tasks[0].task);
}

static void test_device_limit_rejects_only_that_device(void **state)
{
	for (size_t i = 0; i < TASKS_PER_DEVICE_MAX; i++)
		assert_int_equal(start_task(i, 1), 0);
	assert_int_equal(start_task(TASKS_PER_DEVICE_MAX, 1), -EBUSY);
	assert_int_equal(start_task(TASKS_PER_DEVICE_MAX + 1, 2), 0);
	complete_task(0);
	assert_int_equal(start_task(TASKS_PER_DEVICE_MAX, 1), 0);
}

static void test_total_limit_rejects_a_task_and_all_others_finish_once(void **state)
{
	for (size_t i = 0; i < TASKS_MAX; i++)
		assert_int_equal(start_task(i, i), 0);
	assert_int_equal(start_task(TASKS_MAX, TASKS_MAX), -EBUSY);
	complete_all_tasks();
	for (size_t i = 0; i < TASKS_MAX; i++)
		assert_int_equal(tasks[i].finish_count, 1);
	assert_int_equal(tasks[TASKS_MAX].run_tid, 0);
	assert_int_equal(tasks[TASKS_MAX].finish_count, 0);
}

static void test_finish_callback_can_start_a_task_at_the_limit(void **state)
{
	tasks[0].next = &tasks[TASKS_PER_DEVICE_MAX];
	for (size_t i = 0; i < TASKS_PER_DEVICE_MAX; i++)
		assert_int_equal(start_task(i, 1), 0);
	complete_task(0);
	assert_int_equal(workers.running.count, TASKS_PER_DEVICE_MAX);
	complete_task(TASKS_PER_DEVICE_MAX);
}

static void test_thread_creation_failure_returns_ebusy(void **state)
{
	thread_creation_fails = true;
	assert_int_equal(start_task(0, 0), -EBUSY);
	assert_int_equal(workers.running.count, 0);
	thread_creation_fails = false;
	assert_int_equal(start_task(0, 0), 0);
	complete_task(0);
}

#define WORKERS_TEST(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		WORKERS_TEST(test_task_runs_on_a_worker_and_finishes_on_the_caller),
		WORKERS_TEST(test_blocked_task_does_not_delay_later_tasks),
		WORKERS_TEST(test_device_limit_rejects_only_that_device),
		WORKERS_TEST(test_total_limit_rejects_a_task_and_all_others_finish_once),
		WORKERS_TEST(test_finish_callback_can_start_a_task_at_the_limit),
		WORKERS_TEST(test_thread_creation_failure_returns_ebusy),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
