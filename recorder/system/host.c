#include "recorder/system/host.h"

#include <fcntl.h>
#include <inttypes.h>

#include "common/io.h"
#include "common/log.h"
#include "common/units.h"
#include "recorder/system/kernel_features.h"

#define VERSION(major, minor, patch) ((major) * 1000000UL + (minor) * 1000UL + (patch))

char *read_first_line(const char *path, size_t size, char *ret)
{
	_cleanup_fclose_ FILE *file = fopen(path, "re");
	if (!file || !fgets(ret, size, file))
		*ret = 0;
	ret[strcspn(ret, "\r\n")] = 0;
	return ret;
}

uint64_t host_read_sysctl(const char *name)
{
	char path[96], text[32];
	uint64_t number;
	snprintf(path, sizeof(path), "/proc/sys/kernel/%s", name);
	return parse_count(read_first_line(path, sizeof(text), text), &number) == 0 ? number
										    : UINT64_MAX;
}

void host_identify(struct host_identity *ret)
{
	uname(&ret->utsname);
	ret->metadata = (struct segment_host){
		.id = read_first_line("/etc/machine-id", sizeof(ret->id), ret->id),
		.name = ret->utsname.nodename,
		.arch = streq(ret->utsname.machine, "aarch64") ? "arm64" : "amd64",
		.kernel_release = ret->utsname.release,
		.boot_id = read_first_line("/proc/sys/kernel/random/boot_id", sizeof(ret->boot_id),
					   ret->boot_id),
		.recorder_version = BOBBIN_VERSION,
	};
}

static unsigned long parse_version(const char *text)
{
	char *end;
	unsigned long major = strtoul(text, &end, 10);
	unsigned long minor = *end == '.' ? strtoul(end + 1, &end, 10) : 0;
	unsigned long patch = *end == '.' ? strtoul(end + 1, &end, 10) : 0;
	return VERSION(major, minor, MIN(patch, 999));
}

// With hardened usercopy, reading user memory from an interrupt could deadlock from 5.19 until "mm:
// Fix copy_from_user_nofault()" (d319f344561d), which reached 6.1.36 and 6.3.10 and never 6.2. BTF
// does not show this defect. RHEL 9 has the cause from 9.3 on, and also the fix.
bool kernel_can_deadlock(const char *release, const char *version)
{
	// Debian's `release` is always X.Y.0. The upstream version follows "Debian" in `version`.
	unsigned long v = parse_version(release);
	const char *debian = strstr(version, " Debian ");
	if (debian && parse_version(debian + strlen(" Debian ")) / 1000 == v / 1000)
		v = parse_version(debian + strlen(" Debian "));
	return (v >= VERSION(5, 19, 0) && v < VERSION(6, 1, 36)) ||
	       (v >= VERSION(6, 2, 0) && v < VERSION(6, 3, 10));
}

static int check_kernel(const struct utsname *utsname)
{
	if (kernel_can_deadlock(utsname->release, utsname->version)) {
		log_error(
			"Linux %s can deadlock when profiled; upgrade to 6.1.36 or a later 6.1, or to 6.3.10 or later",
			utsname->release);
		return -ENOTSUP;
	}
	int r = kernel_features_detect();
	// Kernels without bpf_loop() also predate the arm64 JIT's support for tail calls in a
	// program with functions (6.0).
	if (r == 0 && streq(utsname->machine, "aarch64") && !kernel_has_feature(KERNEL_LOOP)) {
		log_error(
			"this kernel lacks bpf_loop(), which recording on arm64 requires; upgrade to Linux 6.1.36 or later");
		return -ENOTSUP;
	}
	return r;
}

// BPF timestamps use the host's clock, regardless of the recorder's time namespace.
static bool boot_clock_has_offset(void)
{
	_cleanup_(buffer_deinit) struct buffer text = {};
	if (read_file_at(AT_FDCWD, "/proc/self/timens_offsets", KIB, &text) < 0)
		return false;
	const char *line = strstr((const char *)text.data, "boottime") ?: "";
	return strcspn(line, "123456789") < strcspn(line, "\n");
}

int host_check(const struct host_identity *host, uint64_t frequency_hz)
{
	int r = check_kernel(&host->utsname);
	if (r < 0)
		return r;

	char text[32] = {};
	uint64_t number;
	if (readlink("/proc/self", text, sizeof(text) - 1) < 0 || parse_count(text, &number) < 0 ||
	    number != (uint64_t)getpid()) {
		log_error(
			"/proc belongs to another PID namespace; mount a new one, as 'unshare --mount-proc' does");
		return -ENOTSUP;
	}

	if (boot_clock_has_offset()) {
		log_error(
			"this time namespace offsets CLOCK_BOOTTIME, so sample timestamps would be wrong; start the recorder outside it");
		return -ENOTSUP;
	}

	// Above this rate the kernel throttles the event, and the dropped samples cannot be
	// counted.
	number = host_read_sysctl("perf_event_max_sample_rate");
	if (frequency_hz > number) {
		log_error(
			"the kernel allows at most %" PRIu64
			" samples per second; lower --frequency, or raise kernel.perf_event_max_sample_rate",
			number);
		return -ERANGE;
	}
	return 0;
}
