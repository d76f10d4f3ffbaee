// `bobbin doctor`: checks each prerequisite of recording and uploading. A failed check logs a hint.
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "common/io.h"
#include "common/log.h"
#include "common/options.h"
#include "format/spool.h"
#include "uploader/cli/commands.h"
#include "uploader/cli/sandbox.h"
#include "uploader/export/pairs.h"
#include "uploader/export/receiver.h"
#include "uploader/http/client.h"
#include "uploader/symbolizer/cache/directory.h"

#define SETTINGS_PATH "/etc/default/bobbin"
#define SETTINGS_BYTES_MAX MIB
#define WHITESPACE " \t\r"

static const struct command_spec DOCTOR = {
	.name = "bobbin doctor",
	.usage = "[OPTION...]",
	.description =
		"Checks each prerequisite of recording and uploading, and prints a hint for each\n"
		"failure. Run it as the user who will record, which usually means with sudo. If an\n"
		"endpoint is set, it is sent one export without samples.",
	.examples = "  sudo bobbin doctor\n"
		    "  sudo bobbin doctor --spool /var/spool/bobbin --endpoint http://otel:4318\n",
};

struct request {
	const char *spool, *endpoint, *settings;
	bool verbose;
};

enum check_result {
	CHECK_OK,
	CHECK_SKIPPED, // not configured
	CHECK_LIMITED,
	CHECK_FAILED,
};

static char *trim_whitespace(char *text)
{
	text += strspn(text, WHITESPACE);
	for (size_t n = strlen(text); n && strchr(WHITESPACE, text[n - 1]);)
		text[--n] = 0;
	return text;
}

// Loads the services' OTEL_* and proxy variables, so that the receiver check uses their settings.
static int load_settings(const char *path, bool must_exist)
{
	_cleanup_(buffer_deinit) struct buffer text = {};
	int r = read_file_at(AT_FDCWD, path, SETTINGS_BYTES_MAX, &text);
	if (r < 0)
		return must_exist ? log_errno(r, "cannot read %s", path) : 0;

	char *remaining = (char *)text.data;
	if (remaining && skip_prefix(remaining, "\xef\xbb\xbf")) {
		log_warning("%s starts with a byte order mark, so systemd ignores its first line",
			    path);
		strsep(&remaining, "\n");
	}
	// As in systemd, the last assignment wins. Variables already in the environment take
	// precedence.
	while (remaining) {
		char *end = strrchr(remaining, '\n'), *value = end ? end + 1 : take_ptr(&remaining);
		if (end)
			*end = 0;
		const char *name = trim_whitespace(strsep(&value, "="));
		if (!value || !(skip_prefix(name, "OTEL_") || strcasestr(name, "_proxy")))
			continue;
		value = trim_whitespace(value);
		size_t n = strlen(value);
		if (n >= 2 && strchr("\"'", *value) && value[n - 1] == *value) {
			value[n - 1] = 0;
			value++;
		}
		setenv(name, value, false);
	}
	return 0;
}

// Runs `path --check` with its standard error in `messages_fd`. *ret_status is its wait status.
static int run_recorder(char *path, bool verbose, int messages_fd, int *ret_status)
{
	posix_spawn_file_actions_t actions;
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, messages_fd, STDERR_FILENO);
	if (!verbose)
		posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
	pid_t pid;
	int r = -posix_spawn(&pid, path, &actions, NULL, (char *[]){ path, "--check", NULL },
			     environ);
	posix_spawn_file_actions_destroy(&actions);
	return r ?: waitpid(pid, ret_status, 0) < 0 ? -errno : 0;
}

static enum check_result check_recording(const struct request *q)
{
	_cleanup_free_ char *path = NULL;
	if (sibling_program_path("bobbin-record", &path) < 0 || access(path, F_OK) < 0) {
		log_warning(
			"bobbin-record is not installed in bobbin's directory; to record on this host, "
			"install the package, or build with -Drecorder=enabled");
		return CHECK_LIMITED;
	}

	_cleanup_close_ int fd = memfd_create("messages", MFD_CLOEXEC);
	struct file_range messages = {};
	int status = 0, r = fd < 0 ? -errno : run_recorder(path, q->verbose, fd, &status);
	r = r ?: file_range_of(fd, &messages) ?: file_range_copy(&messages, STDERR_FILENO);
	if (r < 0)
		log_errno(r, "cannot run %s", path);
	if (WIFSIGNALED(status))
		log_error(
			"%s was killed by a signal (%s); a seccomp profile must allow bpf and perf_event_open",
			path, strsignal(WTERMSIG(status)));
	return r || status ? CHECK_FAILED : messages.size ? CHECK_LIMITED : CHECK_OK;
}

static enum check_result check_spool(const struct request *q)
{
	if (!q->spool)
		return CHECK_SKIPPED;
	_cleanup_(spool_freep) struct spool *spool = NULL;
	_cleanup_vec_ struct spool_entries rejected = {};
	int r = spool_open(q->spool, &spool);
	if (r == -ENOENT || r == -EMEDIUMTYPE) {
		log_error("there is no spool at %s; 'bobbin record --spool' creates one", q->spool);
		return CHECK_FAILED;
	}
	if (r == 0 && faccessat(spool->fd, spool_area_name(SPOOL_READY), W_OK, AT_EACCESS) < 0)
		r = -errno;
	r = r ?: spool_list(spool, SPOOL_REJECTED, &rejected);
	if (r < 0) {
		log_errno(r, "cannot claim segments in %s", q->spool);
		log_info(
			"an uploader must own the spool, or be in the group passed to 'bobbin record "
			"--group'");
		return CHECK_FAILED;
	}
	if (!rejected.count)
		return CHECK_OK;
	log_warning(
		"%s/rejected contains %zu rejected segments, each with its reason; 'bobbin upload "
		"--retry-rejected' sends them again",
		q->spool, rejected.count);
	return CHECK_LIMITED;
}

static enum check_result check_cache(const struct request *q)
{
	_cleanup_free_ char *directory = cache_directory_create();
	if (directory && access(directory, W_OK) == 0)
		return CHECK_OK;
	log_warning(
		"without a symbol cache, symbolization is slower; set XDG_CACHE_HOME to a directory "
		"that this user can write");
	return CHECK_LIMITED;
}

static enum check_result check_landlock(const struct request *q)
{
	if (sandbox_has_landlock())
		return CHECK_OK;
	log_warning(
		"the uploader cannot sandbox itself; that needs Landlock ABI 2 (Linux 5.19, RHEL 9.6), "
		"CONFIG_SECURITY_LANDLOCK=y, "
		"'landlock' in the kernel's lsm= list, and in a container the landlock_* calls");
	return CHECK_LIMITED;
}

static enum check_result check_curl(const struct request *q)
{
	_cleanup_(http_client_freep) struct http_client *client = NULL;
	return http_client_new(&client) < 0 ? CHECK_FAILED : CHECK_OK;
}

static enum check_result check_receiver(const struct request *q)
{
	if (!q->endpoint && !get_environment_value("OTEL_EXPORTER_OTLP_PROFILES_ENDPOINT") &&
	    !get_environment_value("OTEL_EXPORTER_OTLP_ENDPOINT"))
		return CHECK_SKIPPED;
	return receiver_check_endpoint(q->endpoint) < 0 ? CHECK_FAILED : CHECK_OK;
}

static const struct {
	const char *title;
	enum check_result (*run)(const struct request *q);
	const char *skip_hint;
} CHECKS[] = {
	{ "recording: kernel, capabilities, BPF, perf events, sandboxes", check_recording },
	{ "spool", check_spool, "pass --spool DIR" },
	{ "symbol cache", check_cache },
	{ "Landlock", check_landlock },
	{ "libcurl", check_curl },
	{ "receiver", check_receiver, "pass --endpoint URL, or set OTEL_EXPORTER_OTLP_ENDPOINT" },
};

int command_doctor(int argc, char **argv)
{
	static const char *const result_names[] = { "ok", "skipped", "limited", "FAILED" };
	struct request q = {};
	const struct option_spec options[] = {
		{ "spool", OPTION_STRING, &q.spool, "DIR",
		  "Check the uploader's access to this spool" },
		{ "endpoint", OPTION_STRING, &q.endpoint, "URL", "Check this receiver" },
		{ "env-file", OPTION_STRING, &q.settings, "FILE",
		  "Environment file of the services (" SETTINGS_PATH ")" },
		{ "verbose", OPTION_FLAG, &q.verbose, NULL, "Show the BPF programs' sizes", 'v' },
		{},
	};
	struct command_spec command = DOCTOR;
	command.options = options;
	int first = options_parse(&command, argc, argv);
	if (first < argc)
		return usage_error(&command, "unexpected '%s'", argv[first]);
	if (load_settings(q.settings ?: SETTINGS_PATH, q.settings) < 0)
		return EXIT_FAILURE;

	bool failed = false;
	for (size_t i = 0; i < ARRAY_SIZE(CHECKS); i++) {
		enum check_result result = CHECKS[i].run(&q);
		printf("%-9s%s", result_names[result], CHECKS[i].title);
		if (result == CHECK_SKIPPED)
			printf(": %s", CHECKS[i].skip_hint);
		putchar('\n');
		fflush(stdout);
		failed |= result == CHECK_FAILED;
	}
	return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
