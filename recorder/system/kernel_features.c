#include "recorder/system/kernel_features.h"

#include <fcntl.h>
#include <linux/btf.h>

#include "common/io.h"
#include "common/log.h"

#define CHUNK_BYTES (32 * KIB)
#define NAME_BYTES_MAX 48 // with a NUL on each side
#define ALL_FEATURES ((1U << KERNEL_FEATURE_COUNT) - 1)

// For each feature, an identifier that the BTF contains only if the kernel has that feature.
static const char *const BTF_NAMES[KERNEL_FEATURE_COUNT] = {
	[KERNEL_TASK_STORAGE] = "BPF_MAP_TYPE_TASK_STORAGE",
	[KERNEL_FOR_EACH_MAP_ELEM] = "BPF_FUNC_for_each_map_elem",
	[KERNEL_SNPRINTF] = "BPF_FUNC_snprintf",
	[KERNEL_SYSCALL_PROGRAMS] = "BPF_PROG_TYPE_SYSCALL",
	[KERNEL_ATTACH_COOKIE] = "BPF_FUNC_get_attach_cookie",
	[KERNEL_TASK_PT_REGS] = "BPF_FUNC_task_pt_regs",
	[KERNEL_KALLSYMS_LOOKUP] = "BPF_FUNC_kallsyms_lookup_name",
	[KERNEL_LOOP] = "BPF_FUNC_loop",
	[KERNEL_COPY_FROM_USER_TASK] = "BPF_FUNC_copy_from_user_task",
	[KERNEL_RDONLY_CAST] = "bpf_rdonly_cast",
	[KERNEL_FILE_LOCK_CORE] = "file_lock_core",
	[KERNEL_SCHED_EXIT_TRACEPOINT] = "btf_trace_sched_exit_tp",
};

static uint32_t detected_features; // bit mask

bool kernel_has_feature(enum kernel_feature feature)
{
	return detected_features >> feature & 1;
}

static bool contains_string(const char *strings, size_t size, const char *name)
{
	char delimited[NAME_BYTES_MAX];
	int length = snprintf(delimited, sizeof(delimited), "%c%s", 0, name);
	return memmem(strings, size, delimited, length + 1);
}

// Searches only the string section, which costs a fraction of parsing the types. Consecutive chunks
// overlap, so that each name is entirely in one of them.
static int search_btf_strings(void)
{
	_cleanup_close_ int fd = open(KERNEL_BTF_PATH, O_RDONLY | O_CLOEXEC);
	struct file_range file;
	struct btf_header header;
	int r = fd < 0 ? -errno : file_range_of(fd, &file);
	r = r ?: file_range_read(&file, 0, sizeof(header), &header);
	for (uint64_t offset = 0;
	     r == 0 && offset < header.str_len && detected_features != ALL_FEATURES;
	     offset += CHUNK_BYTES - NAME_BYTES_MAX) {
		char chunk[CHUNK_BYTES];
		size_t size = MIN(sizeof(chunk), header.str_len - offset);
		r = file_range_read(&file, offset + header.hdr_len + header.str_off, size, chunk);
		for (int i = 0; r == 0 && i < KERNEL_FEATURE_COUNT; i++)
			if (!kernel_has_feature(i) && contains_string(chunk, size, BTF_NAMES[i]))
				detected_features |= 1U << i;
	}
	return r;
}

int kernel_features_detect(void)
{
	int r = search_btf_strings();
	if (r < 0)
		return log_errno(
			r,
			"recording requires /sys mounted and a kernel with CONFIG_DEBUG_INFO_BTF=y: " KERNEL_BTF_PATH);

	_cleanup_(buffer_deinit) struct buffer missing = {};
	for (int i = 0; i < KERNEL_REQUIRED_FEATURE_COUNT; i++)
		if (!kernel_has_feature(i))
			buffer_printf(&missing, "%s%s", missing.size ? ", " : "", BTF_NAMES[i]);
	if (!missing.size)
		return 0;
	log_error(
		"this kernel lacks BPF features that recording requires: %s; Linux 5.15 and RHEL 9.1 have them",
		(char *)missing.data);
	return -ENOTSUP;
}
