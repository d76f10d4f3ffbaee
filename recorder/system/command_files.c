#include "recorder/system/command_files.h"

#include <ctype.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <spawn.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "bpf/abi/runtime_list.h"
#include "common/interner.h"
#include "common/io.h"
#include "recorder/system/procfs.h"

#define LISTING_BYTES_MAX MIB
#define SCRIPT_BYTES_MAX (64 * KIB) // only the start of a longer script is read
#define NESTING_MAX 6		    // of scripts and interpreters
#define LOOKUPS_MAX 256
#define BINARIES_MAX 12
#define VERSIONS_MAX 2 // of one runtime, when several are installed

#define PROGRAMS(id, name, on_demand, has_jit, has_end_hook, can_resume, ...) \
	[id] = { __VA_ARGS__ },
static const char *const PROGRAM_NAMES[][2] = { EACH_RUNTIME(PROGRAMS) };

static const char *const SHELLS[] = { "sh", "bash", "dash", "ash", "ksh", "zsh", NULL };

// Words after which a shell expects a command, and commands that run their arguments.
static const char *const COMMAND_PREFIXES[] = {
	"!",	"if",	   "then", "elif", "else",  "do",      "while",	  "until",  "exec", "env",
	"time", "command", "nice", "sudo", "nohup", "timeout", "taskset", "setsid", NULL,
};

// Launchers that load or execute the runtime from another file. `pattern` is relative to the
// directory of the launcher's real path.
static const struct {
	const char *name, *pattern;
} LAUNCHERS[] = {
	{ "java", "../lib/server/libjvm.so" },
	{ "dotnet", "shared/Microsoft.NETCore.App/*/libcoreclr.so" },
	{ "erl", "../erts-*/bin/beam.smp" },
};

// Where version managers install a program, relative to their directory of shims.
static const char *const SHIM_TARGETS[] = {
	"../versions/*/bin/",	// pyenv, rbenv, nodenv, plenv, phpenv, jenv
	"../installs/*/*/bin/", // asdf, mise
};

struct prediction {
	int fd;
	struct interner looked_up_names, sent_paths;
	unsigned binary_count, depth;
	bool has_read_leases;
	inode_vec leased_inodes;
};

static void add_program(struct prediction *p, const char *name, bool is_certain);

// "python3.11" and "libjvm.so" match, and "node_exporter" does not.
static bool matches_program(const char *file, const char *program)
{
	const char *suffix =
		program ? skip_prefix(skip_prefix(file, "lib") ?: file, program) : NULL;
	return suffix && !isalpha((uint8_t)*suffix) && *suffix != '_';
}

uint32_t guess_runtime_from_path(const char *path)
{
	const char *file = basename(path);
	for (size_t i = 0; i < ARRAY_SIZE(PROGRAM_NAMES); i++)
		if (matches_program(file, PROGRAM_NAMES[i][0]) ||
		    matches_program(file, PROGRAM_NAMES[i][1]))
			return RUNTIME_BIT(i);
	return 0;
}

static bool is_listed(const char *word, const char *const *list)
{
	while (*list && !streq(word, *list))
		list++;
	return *list;
}

static bool is_executable(const char *path)
{
	struct stat st;
	return stat(path, &st) == 0 && S_ISREG(st.st_mode) && access(path, X_OK) == 0;
}

bool command_search_path(const char *name, char ret[static PATH_MAX])
{
	snprintf(ret, PATH_MAX, "%s", name);
	for (const char *dir = getenv("PATH") ?: "/bin:/usr/bin"; !strchr(name, '/'); dir++) {
		int length = strcspn(dir, ":");
		snprintf(ret, PATH_MAX, "%.*s/%s", MAX(length, 1), length ? dir : ".", name);
		dir += length;
		if (is_executable(ret) || !*dir)
			break;
	}
	return is_executable(ret);
}

// Returns whether `path` is new.
static bool send_path(struct prediction *p, const char *path)
{
	uint32_t id;
	return interner_add(&p->sent_paths, path, strlen(path), &id) > 0 &&
	       write_all(p->fd, path, strlen(path) + 1) == 0;
}

// Runs `ld.so --list`, because only the dynamic linker knows its search path. No code of `binary`
// is executed.
static void list_libraries(const char *binary, struct buffer *out)
{
	Dl_info linker;
	int pipe_fds[2];
	if (!dladdr((void *)getauxval(AT_BASE), &linker) || pipe2(pipe_fds, O_CLOEXEC) < 0)
		return;

	posix_spawn_file_actions_t actions;
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, pipe_fds[1], STDOUT_FILENO);
	posix_spawn_file_actions_adddup2(&actions, pipe_fds[1], STDERR_FILENO);
	pid_t pid;
	char *argv[] = { (char *)linker.dli_fname, "--list", (char *)binary, NULL };
	bool spawned = posix_spawn(&pid, linker.dli_fname, &actions, NULL, argv, environ) == 0;
	posix_spawn_file_actions_destroy(&actions);

	close(pipe_fds[1]);
	read_to_end(pipe_fds[0], LISTING_BYTES_MAX, out);
	close(pipe_fds[0]);
	if (spawned)
		waitpid(pid, NULL, 0);
}

// The dynamic linker prints "NAME => PATH (ADDRESS)" or "PATH (ADDRESS)".
static void add_binary(struct prediction *p, const char *binary)
{
	if (p->binary_count == BINARIES_MAX || !send_path(p, binary))
		return;
	p->binary_count++;
	_cleanup_(buffer_deinit) struct buffer listing = {};
	list_libraries(binary, &listing);
	for (char *rest = (char *)listing.data; rest;) {
		char *line = strsep(&rest, "\n"), *arrow = strstr(line, " => ");
		char *path = arrow ? arrow + strlen(" => ") : line + strspn(line, "\t");
		char *end = strstr(path, " (0x");
		if (!end)
			continue;
		*end = 0;
		send_path(p, path);
	}
}

static int compare_latest_access_first(const void *left, const void *right)
{
	struct stat a = {}, b = {};
	stat(*(char *const *)left, &a);
	stat(*(char *const *)right, &b);
	return COMPARE(b.st_atim.tv_sec, a.st_atim.tv_sec);
}

// Adds the most recently used matches of `pattern` and `name`, relative to the directory of `path`.
// Returns whether there are any.
static bool add_matches(struct prediction *p, const char *path, const char *pattern,
			const char *name)
{
	_cleanup_(buffer_deinit) struct buffer full_pattern = {};
	buffer_printf(&full_pattern, "%.*s%s%s", (int)(basename(path) - path), path, pattern, name);
	_cleanup_(globfree) glob_t matches = {};
	if (full_pattern.failed || glob((char *)full_pattern.data, 0, NULL, &matches) != 0)
		return false;
	qsort(matches.gl_pathv, matches.gl_pathc, sizeof(char *), compare_latest_access_first);
	for (size_t i = 0; i < MIN(matches.gl_pathc, VERSIONS_MAX); i++) {
		if (*name) // the target of a shim may be a script
			add_program(p, matches.gl_pathv[i], false);
		else
			add_binary(p, matches.gl_pathv[i]);
	}
	return true;
}

// Returns whether `path` is a shim whose targets were found.
static bool add_shim_targets(struct prediction *p, const char *path)
{
	bool is_found = false;
	if (!strstr(path, "/shims/") || strstr(path, "/shims/../"))
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(SHIM_TARGETS); i++)
		is_found |= add_matches(p, path, SHIM_TARGETS[i], basename(path));
	return is_found;
}

// Replaces $NAME or ${NAME} at the start of `word` from the environment.
static void expand_word(const char *word, char ret[static PATH_MAX])
{
	snprintf(ret, PATH_MAX, "%s", word);
	if (*word != '$')
		return;
	const char *start = word + 1 + (word[1] == '{'), *end = start;
	while (isalnum((uint8_t)*end) || *end == '_')
		end++;
	_cleanup_free_ char *name = strndup(start, end - start);
	const char *value = name ? getenv(name) : NULL, *fallback = skip_prefix(end, ":-");
	if (value)
		snprintf(ret, PATH_MAX, "%s%s", value, fallback ? "" : end + (*end == '}'));
	else if (fallback)
		snprintf(ret, PATH_MAX, "%.*s", (int)strcspn(fallback, "}"), fallback);
}

// Handles one word where the shell expects a command. Returns whether a command may still follow.
static bool add_command_word(struct prediction *p, const char *word)
{
	const char *assignment = strchr(word, '=');
	if (is_listed(basename(word), COMMAND_PREFIXES) || *word == '-' || isdigit((uint8_t)*word))
		return true;
	char name[PATH_MAX];
	expand_word(assignment ? assignment + 1 : word, name);
	if (!assignment || guess_runtime_from_path(name))
		add_program(p, name, false);
	// A path that only the shell can compute still suggests the runtime.
	if (!assignment && strchr(name, '$') && guess_runtime_from_path(name))
		send_path(p, name);
	return assignment || is_listed(basename(name), SHELLS);
}

// Finds the commands in shell syntax, approximately: quotes are ignored, so the argument of
// `sh -c` is searched too. Modifies `text`.
static void scan_shell_text(struct prediction *p, char *text)
{
	char *unquoted = text;
	for (const char *c = text; *c; c++)
		if (!strchr("\"'\r", *c))
			*unquoted++ = *c;
	*unquoted = 0;

	for (char *line; (line = strsep(&text, "\n"));) {
		line += strspn(line, " \t");
		char *comment = *line == '#' ? line : strstr(line, " #");
		if (comment)
			*comment = 0;
		for (char *command, *rest; (command = strsep(&line, ";&|()`"));) {
			char *word = strtok_r(command, " \t", &rest);
			while (word && (streq(word, "{") || add_command_word(p, word)))
				word = strtok_r(NULL, " \t", &rest);
		}
	}
}

// `text` follows the "#!". Modifies it.
static void add_script(struct prediction *p, char *text)
{
	char *first_line = strsep(&text, "\n"), *rest;
	const char *interpreter = strtok_r(first_line, " \t\r", &rest);
	if (interpreter && has_suffix(interpreter, "/env")) {
		add_program(p, interpreter, true);
		do
			interpreter = strtok_r(NULL, " \t\r", &rest);
		while (interpreter && (*interpreter == '-' || strchr(interpreter, '=')));
	}
	if (!interpreter)
		return;
	add_program(p, interpreter, true);
	if (text && is_listed(basename(interpreter), SHELLS))
		scan_shell_text(p, text);
}

// Reads the start of `path` into `out`, NUL-terminated, unless it is an ELF file.
static bool read_script(const char *path, struct buffer *out)
{
	_cleanup_close_ int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
	char magic[4];
	struct file_range file;
	if (file_range_of(fd, &file) < 0 || file_range_read(&file, 0, sizeof(magic), magic) < 0 ||
	    memcmp(magic, "\177ELF", sizeof(magic)) == 0)
		return false;
	size_t size = MIN(file.size, SCRIPT_BYTES_MAX);
	if (!buffer_reserve(out, size + 1) || file_range_read(&file, 0, size, out->data) < 0)
		return false;
	out->data[size] = 0;
	return true;
}

static void add_executable(struct prediction *p, const char *path, bool is_certain)
{
	char real_path[PATH_MAX];
	bool is_shim = add_shim_targets(p, path);
	if (!realpath(path, real_path))
		snprintf(real_path, sizeof(real_path), "%s", path);
	for (size_t i = 0; i < ARRAY_SIZE(LAUNCHERS); i++)
		if (streq(basename(real_path), LAUNCHERS[i].name))
			add_matches(p, real_path, LAUNCHERS[i].pattern, "");

	_cleanup_(buffer_deinit) struct buffer script = {};
	if (read_script(path, &script) && skip_prefix((char *)script.data, "#!")) {
		if (is_shim) // its targets are known, so only its interpreter is missing
			*strchrnul((char *)script.data, '\n') = 0;
		add_script(p, (char *)script.data + 2);
	} else if (guess_runtime_from_path(real_path)) {
		add_binary(p, real_path);
	} else if (is_certain || guess_runtime_from_path(path)) {
		add_binary(p, path);
	}
}

// Opening such a file signals the lease's owner. Devices are not compared, because stat() reports
// another one than /proc/locks on Btrfs and overlayfs.
static bool has_write_lease(struct prediction *p, const char *path)
{
	if (!p->has_read_leases)
		procfs_list_write_leases(&p->leased_inodes);
	p->has_read_leases = true;
	struct stat st;
	if (!p->leased_inodes.count || stat(path, &st) < 0)
		return false;
	vec_foreach(inode, &p->leased_inodes)
		if (*inode == st.st_ino)
			return true;
	return false;
}

// Unless it `is_certain` to run, a binary is added only if its name suggests a runtime.
static void add_program(struct prediction *p, const char *name, bool is_certain)
{
	char path[PATH_MAX];
	uint32_t id;
	if (p->depth == NESTING_MAX || interner_count(&p->looked_up_names) == LOOKUPS_MAX ||
	    interner_add(&p->looked_up_names, name, strlen(name), &id) <= 0 ||
	    !command_search_path(name, path) || (!is_certain && has_write_lease(p, path)))
		return;
	p->depth++;
	add_executable(p, path, is_certain);
	p->depth--;
}

// `arguments` follow the name of a shell: options, and then a script's path or the text for -c.
static void scan_shell_arguments(struct prediction *p, char **arguments)
{
	bool has_command_text = false;
	for (; *arguments && **arguments == '-'; arguments++)
		has_command_text |= (*arguments)[1] != '-' && strchr(*arguments, 'c');
	_cleanup_(buffer_deinit) struct buffer text = {};
	if (*arguments && has_command_text)
		buffer_printf(&text, "%s", *arguments);
	if (*arguments && (has_command_text ? !text.failed : read_script(*arguments, &text)))
		scan_shell_text(p, (char *)text.data);
}

// Any program may run its arguments, as env and timeout do. Those of a runtime are its own.
void command_files_send(char **argv, int fd)
{
	struct prediction p = { fd };
	for (char **word = argv; *word; word++) {
		add_program(&p, *word, word == argv);
		if (is_listed(basename(*word), SHELLS))
			scan_shell_arguments(&p, word + 1);
		char path[PATH_MAX];
		if (guess_runtime_from_path(*word) && command_search_path(*word, path))
			break;
	}
	interner_deinit(&p.looked_up_names);
	interner_deinit(&p.sent_paths);
	vec_deinit(&p.leased_inodes);
}
