#include "recorder/config/config.h"

#include <grp.h>
#include <pwd.h>

#include "common/units.h"
#include "format/spool.h"

#define FREQUENCY_MAX 10000
#define PID_SEPARATORS ", \t\r\n"
#define PROBE_RATE_MAX 1000000
#define MEMORY_MIN (4 * MIB)
#define SPOOL_MIN (64 * KIB) // a segment is 1/16 of the budget, and at least one page

// Option values as parsed, before they are resolved into struct config.
struct raw_options {
	const char *user, *group;
	struct string_list pids, excluded_users, events;
	int symbols;
};

static void raw_options_deinit(struct raw_options *raw)
{
	string_list_deinit(&raw->pids);
	string_list_deinit(&raw->events);
	string_list_deinit(&raw->excluded_users);
}

static bool parse_id(const char *text, uint32_t *ret)
{
	uint64_t id;
	if (parse_count(text, &id) < 0 || id >= UINT32_MAX)
		return false;
	*ret = id;
	return true;
}

static bool resolve_user(const char *name, uint32_t *ret)
{
	const struct passwd *entry = getpwnam(name);
	if (entry)
		*ret = entry->pw_uid;
	return entry || parse_id(name, ret);
}

static bool resolve_group(const char *name, uint32_t *ret)
{
	const struct group *entry = getgrnam(name);
	if (entry)
		*ret = entry->gr_gid;
	return entry || parse_id(name, ret);
}

static int resolve_users_and_groups(const struct command_spec *spec, const struct raw_options *raw,
				    struct config *c)
{
	const char *sudo_uid = getuid() == 0 ? getenv("SUDO_UID") : NULL;
	if (sudo_uid && !parse_id(sudo_uid, &c->user))
		return usage_error(spec, "SUDO_UID '%s' is not a user ID; unset it", sudo_uid);
	if (raw->user && !resolve_user(raw->user, &c->user))
		return usage_error(spec, "--user: no user named '%s'", raw->user);
	if (c->user == getuid())
		c->user = -1;
	if (c->user != (uid_t)-1 && getuid() != 0)
		return usage_error(spec, "only root can use --user");
	if (raw->group && !resolve_group(raw->group, &c->group))
		return usage_error(spec, "--group: no group named '%s'", raw->group);

	if (raw->excluded_users.count > EXCLUSIONS_MAX ||
	    c->excluded_cgroups.count > EXCLUSIONS_MAX)
		return usage_error(
			spec,
			"at most %d users and %d cgroups can be excluded; exclude a common parent cgroup instead",
			EXCLUSIONS_MAX, EXCLUSIONS_MAX);
	vec_foreach(name, &raw->excluded_users)
		if (!resolve_user(*name, &c->excluded_uids[c->excluded_uid_count++]))
			return usage_error(spec, "--exclude-user: no user named '%s'", *name);
	return 0;
}

static int add_pid(const struct command_spec *spec, const char *text, struct config *c)
{
	uint32_t pid;
	if (!parse_id(text, &pid) || !pid || pid > INT32_MAX)
		return usage_error(spec, "--pid needs process IDs, separated by commas, not '%s'",
				   text);
	vec_foreach(other, &c->pids)
		if (*other == pid)
			return 0;
	if (c->pids.count == ROOT_PIDS_MAX || vec_push(&c->pids, pid) < 0)
		return usage_error(
			spec,
			"--pid takes at most %u processes; record their parent or their cgroup",
			ROOT_PIDS_MAX);
	return 0;
}

static int compare_descending(const void *left, const void *right)
{
	return *(const int32_t *)right - *(const int32_t *)left;
}

// White space also separates PIDs, as in the output of pidof and pgrep.
static int parse_pids(const struct command_spec *spec, const struct string_list *lists,
		      struct config *c)
{
	vec_foreach(list, lists) {
		const char *next = *list + strspn(*list, PID_SEPARATORS);
		do {
			char word[32];
			size_t length = strcspn(next, PID_SEPARATORS);
			snprintf(word, sizeof(word), "%.*s", (int)length, next);
			if (add_pid(spec, word, c))
				return EXIT_USAGE;
			next += length + strspn(next + length, PID_SEPARATORS);
		} while (*next);
	}
	vec_sort(&c->pids, compare_descending);
	return 0;
}

static int check_usage(const struct command_spec *spec, struct config *c)
{
	int targets = !!c->command + !!c->pids.count + !!c->cgroup + c->all;
	if (targets > 1)
		return usage_error(spec, "specify only one of -- CMD, --pid, --cgroup and --all");
	if (!targets && !c->check)
		return usage_error(
			spec, "missing target: specify -- CMD, --pid PID, --cgroup PATH or --all");
	c->uses_default_spool = !c->spool && !c->check;
	if (c->uses_default_spool)
		c->spool = SPOOL_DEFAULT_PATH;
	if (c->frequency_hz > FREQUENCY_MAX)
		return usage_error(spec, "--frequency can be at most %d", FREQUENCY_MAX);
	if (c->probe_rate > PROBE_RATE_MAX || c->probes.count > PROBES_MAX)
		return usage_error(
			spec, "at most %d probes are supported, and --probe-rate can be at most %d",
			PROBES_MAX, PROBE_RATE_MAX);
	vec_foreach(probe, &c->probes) {
		const char *colon = strchr(*probe, ':');
		if (!colon || colon == *probe || !colon[1])
			return usage_error(
				spec,
				"--probe needs FILE:SYMBOL, FILE:PROVIDER:NAME or tracepoint:NAME, not '%s'",
				*probe);
	}
	if (c->max_spool_bytes && c->max_spool_bytes < SPOOL_MIN)
		return usage_error(
			spec, "--max-size must be at least %s, and symbol bundles need tens of MiB",
			format_size(SPOOL_MIN).text);
	if (c->max_memory_bytes < MEMORY_MIN)
		return usage_error(spec, "--max-memory must be at least %s",
				   format_size(MEMORY_MIN).text);
	return 0;
}

int config_parse(int argc, char **argv, struct config *c)
{
	*c = (struct config){ .frequency_hz = 99,
			      .probe_rate = 10000,
			      .max_memory_bytes = 128 * MIB,
			      .user = -1,
			      .group = -1 };
	_cleanup_(raw_options_deinit) struct raw_options raw = { .symbols = 1 };
	// clang-format off
	const struct option_spec options[] = {
		{ "spool", OPTION_STRING, &c->spool, "DIR", "Spool to create or add to (default: a new ./bobbin.spool)" },
		{ "pid", OPTION_STRINGS, &raw.pids, "PID,...", "Record these processes and their descendants; may be repeated", 'p' },
		{ "cgroup", OPTION_STRING, &c->cgroup, "PATH", "Record a cgroup and its descendants" },
		{ "all", OPTION_FLAG, &c->all, NULL, "Record this PID namespace and its descendants" },
		{ "frequency", OPTION_COUNT, &c->frequency_hz, "HZ", "Samples per second of CPU time (99)", 'F', .is_overridable = true },
		{ "duration", OPTION_DURATION, &c->duration_ns, "TIME", "Stop recording after TIME" },
		{ "off-cpu", OPTION_FLAG, &c->off_cpu, NULL, "Also record off-CPU stacks and their durations" },
		{ "memory", OPTION_FLAG, &c->memory, NULL, "Also record resident memory, page faults, allocations and live heaps" },
		{ "wakers", OPTION_FLAG, &c->wakers, NULL, "Also record what ended each wait, such as a lock's holder; implies --off-cpu" },
		{ "goroutines", OPTION_FLAG, &c->goroutines, NULL, "Also record the stacks of parked goroutines and their durations" },
		{ "probe", OPTION_STRINGS, &c->probes, "PROBE", "Also record each hit of FILE:SYMBOL, FILE:PROVIDER:NAME or tracepoint:NAME" },
		{ "probe-rate", OPTION_COUNT, &c->probe_rate, "N", "Hits per second of each probe, past which hits are sampled with weights (10000)" },
		{ "event", OPTION_STRINGS, &raw.events, "NAME[:PERIOD]", "Also sample a perf event, such as cache-misses or major-faults" },
		{ "process-titles", OPTION_FLAG, &c->process_titles, NULL, "Name processes by the title that they set, as ps shows it" },
		{ "max-size", OPTION_SIZE, &c->max_spool_bytes, "SIZE", "Spool size limit; the oldest segments are evicted first" },
		{ "max-memory", OPTION_SIZE, &c->max_memory_bytes, "SIZE", "Memory limit for BPF maps (128M)" },
		{ "symbols", OPTION_CHOICE, &raw.symbols, "names|full", "Store only symbol names, or DWARF too (full)" },
		{ "preload", OPTION_STRINGS, &c->preload, "FILE", "Load FILE's unwind table before sampling starts" },
		{ "no-cache", OPTION_FLAG, &c->no_cache, NULL, "Do not read or write the cache of unwind tables" },
		{ "user", OPTION_STRING, &raw.user, "NAME", "Run CMD as this user, who also owns the spool" },
		{ "group", OPTION_STRING, &raw.group, "NAME", "Let this group read and upload the spool", .is_overridable = true },
		{ "exclude-user", OPTION_STRINGS, &raw.excluded_users, "NAME", "Exclude this user's processes" },
		{ "exclude-cgroup", OPTION_STRINGS, &c->excluded_cgroups, "PATH", "Exclude a cgroup and its descendants" },
		{ "metrics-file", OPTION_STRING, &c->metrics_file, "PATH", "Prometheus metrics file (DIR/recorder.prom)" },
		{ "check", OPTION_FLAG, &c->check, NULL, "Check the requirements for recording, then exit" },
		{},
	};
	// clang-format on
	const struct command_spec spec = {
		.name = "bobbin record",
		.usage = "[OPTION...] (-- CMD... | --pid PID | --cgroup PATH | --all)",
		.description =
			"Samples stacks into a spool, until the target exits or a signal arrives. Requires root or\n"
			"capabilities. Under sudo, CMD runs as the invoking user, who owns the spool.",
		.examples =
			"  sudo bobbin record -- make -j8\n"
			"  sudo bobbin record --spool web.spool --pid 4242 --duration 30s\n"
			"  sudo bobbin record --spool why.spool --off-cpu --probe ./shop:main.pay -- ./shop\n"
			"  sudo bobbin record --spool /var/spool/bobbin --all --frequency 19 --group bobbin\n",
		.options = options,
		.takes_command = true,
	};

	int first = options_parse(&spec, argc, argv);
	c->command = first < argc ? argv + first : NULL;
	c->off_cpu |= c->wakers;
	c->names_only = raw.symbols == 0;
	return parse_pids(&spec, &raw.pids, c) ?: perf_counters_parse(&spec, &raw.events, &c->counters) ?: check_usage(&spec, c) ?: resolve_users_and_groups(&spec, &raw, c);
}
