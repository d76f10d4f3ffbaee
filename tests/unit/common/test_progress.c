#include <fcntl.h>
#include <pty.h>

#include "common/io.h"
#include "common/progress.h"
#include "tests/unit/unit.h"

// Advances a progress indicator to 25% with standard error on fds[1], and reads the output from
// fds[0].
static void capture_progress(int fds[2], struct buffer *ret)
{
	_cleanup_close_ int saved = dup(STDERR_FILENO);
	dup2(fds[1], STDERR_FILENO);
	struct progress p = progress_begin("Packing", 400);
	p.next_draw_ns = 0;
	progress_advance(&p, 100);
	progress_clear(&p);
	dup2(saved, STDERR_FILENO);

	closep(&fds[1]);
	read_to_end(fds[0], KIB, ret); // a pty reports EIO at end of file
	buffer_append(ret, "", 1);
	closep(&fds[0]);
}

static void test_progress_is_drawn_only_on_a_terminal(void **state)
{
	int terminal[2], pipe_fds[2];
	_cleanup_(buffer_deinit) struct buffer terminal_output = {}, pipe_output = {};
	assert_int_equal(setenv("TERM", "xterm", true), 0);
	assert_int_equal(openpty(&terminal[0], &terminal[1], NULL, NULL, NULL), 0);
	assert_int_equal(pipe2(pipe_fds, O_CLOEXEC), 0);

	capture_progress(terminal, &terminal_output);
	assert_non_null(strstr((char *)terminal_output.data, "Packing: 25%"));
	assert_true(has_suffix((char *)terminal_output.data, "\r\033[K"));
	capture_progress(pipe_fds, &pipe_output);
	assert_string_equal((char *)pipe_output.data, "");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_progress_is_drawn_only_on_a_terminal),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
