#include "recorder/allocations/attachment.h"

#include <bpf/bpf.h>
#include <fcntl.h>

#include "common/log.h"
#include "recorder/system/procfs.h"

#define WARNINGS_MAX 10
#define FILES_PER_PROCESS_MAX 64
#define MAPPINGS_MAX 65536 // a JVM's thread stacks precede its libraries

struct attached_file {
	struct file_version version;
	struct go_heap_layout go_heap;
	link_fd_vec link_fds;
	int index;		    // in `used_indexes`, or -1
	bool is_mapped, was_mapped; // in the current update; in an earlier one
};

bool attachment_context_count_incident(struct attachment_context *context, enum incident incident)
{
	worker_context_count_incident(context->worker_context, incident);
	return __atomic_load_n(&context->warning_count, __ATOMIC_RELAXED) < WARNINGS_MAX &&
	       __atomic_fetch_add(&context->warning_count, 1, __ATOMIC_RELAXED) < WARNINGS_MAX;
}

static const char *describe_failure(int error)
{
	if (error == -ENOTSUP)
		return "its runtime or its probes are not supported, or it is a libjvm.so without a symbol table";
	if (error == -ENOSPC)
		return "too many files are attached already";
	if ((error == -EACCES || error == -EPERM) && !process_uprobes_have_links())
		return "before Linux 6.6, attaching requires CAP_SYS_ADMIN, which is dropped after start-up; start the recorder after the process, or pass a command's file to --preload";
	return strerror(-error);
}

static void report_failure(struct attachment_context *context, uint32_t pid, const char *name,
			   int error)
{
	if (error != -ESRCH &&
	    attachment_context_count_incident(context, INCIDENT_ALLOCATIONS_UNATTACHED))
		log_warning("cannot record the allocations of %s in process %u: %s", name, pid,
			    describe_failure(error));
}

static int acquire_index(struct attachment_context *context)
{
	for (int i = 0; i < ALLOCATION_ATTACHMENTS_MAX; i++)
		if (!__atomic_exchange_n(&context->used_indexes[i], true, __ATOMIC_ACQUIRE))
			return i;
	return -1;
}

static void detach_file(struct attachment_context *context, struct attached_file *file)
{
	vec_foreach(fd, &file->link_fds)
		close(*fd);
	vec_deinit(&file->link_fds);
	if (file->index >= 0)
		__atomic_store_n(&context->used_indexes[file->index], false, __ATOMIC_RELEASE);
	file->index = -1;
}

static int attach_sites(struct attachment_context *context, uint32_t pid, int fd,
			const struct allocation_sites *sites, struct attached_file *file)
{
	file->index = acquire_index(context);
	if (file->index < 0)
		return -ENOSPC;
	struct uprobe_request request = {
		context->program_fd, fd,	   pid,
		sites->locations,    sites->count, (uint64_t)file->index * ALLOCATION_SITES_MAX,
	};
	int r = bpf_map_update_elem(context->site_tables_fd, &file->index, &sites->table, BPF_ANY)
			?: process_uprobes_attach(&request, &file->link_fds);
	if (r < 0) // with only some of its USDT probes, a live heap would be wrong
		detach_file(context, file);
	return r;
}

// Sets *ret to the entry for the file at `path`, or to NULL if the file has no sites. `name` is for
// messages. Fails if that cannot be determined.
static int get_or_attach_file(struct attachment_context *context, struct attached_process *process,
			      const char *path, const char *name, struct attached_file **ret)
{
	struct stat st;
	*ret = NULL;
	if (stat(path, &st) < 0)
		return -errno;
	struct attached_file file = { make_file_version(&st), .index = -1 };
	vec_foreach(known, &process->files)
		if (memcmp(&known->version, &file.version, sizeof(file.version)) == 0)
			*ret = known;
	if (*ret || !S_ISREG(st.st_mode) ||
	    site_cache_is_known_empty(&context->cache, &file.version))
		return 0;

	struct allocation_sites sites;
	_cleanup_close_ int fd = procfs_open_regular_file(AT_FDCWD, path);
	int r = fd < 0 ? fd : site_cache_get(&context->cache, fd, &file.version, &sites);
	if (fd < 0 || r == -ESTALE || (r == 0 && !sites.count))
		return r;
	if (process->files.count == FILES_PER_PROCESS_MAX || vec_reserve(&process->files, 1) < 0) {
		report_failure(context, process->target.pid, name, -ENOSPC);
		return 0;
	}
	file.go_heap = sites.go_heap;
	r = r ?: attach_sites(context, process->target.pid, fd, &sites, &file);
	if (r < 0)
		report_failure(context, process->target.pid, name, r);
	*ret = &process->files.items[process->files.count++];
	**ret = file;
	return 0;
}

void attached_process_add_path(struct attachment_context *context, struct attached_process *process,
			       const char *path)
{
	struct attached_file *file;
	get_or_attach_file(context, process, path, path, &file);
}

static void register_go_heap(struct attachment_context *context, struct attached_process *process,
			     const struct attached_file *file, uint64_t code_address)
{
	struct heap_source source = { code_address, file->version.size, file->go_heap };
	process->has_go_heap = bpf_map_update_elem(context->heap_sources_fd, &process->pidfd,
						   &source, BPF_ANY) == 0;
}

// Returns whether the mappings of thread `tid` exist and were all checked.
static bool attach_mappings(struct attachment_context *context, struct attached_process *process,
			    uint32_t tid)
{
	char path[80];
	snprintf(path, sizeof(path), "/proc/%u/maps", tid);
	_cleanup_fclose_ FILE *maps = fopen(path, "re");
	struct maps_line line;
	size_t line_count = 0, failure_count = 0;
	for (; line_count < MAPPINGS_MAX && procfs_read_maps_line(maps, &line); line_count++) {
		if (!line.file)
			continue;
		struct attached_file *file;
		snprintf(path, sizeof(path), MAP_FILES_FORMAT, tid, line.start, line.end);
		failure_count += get_or_attach_file(context, process, path,
						    strchr(line.file, '/') ?: "a file", &file) < 0;
		if (file && !file->is_mapped && file->go_heap.cycle_words)
			register_go_heap(context, process, file, line.start);
		if (file)
			file->is_mapped = true;
	}
	return line_count && !failure_count;
}

// An attachment keeps its file system busy, and would be invalid if the file were overwritten.
void attached_process_update(struct attachment_context *context, struct attached_process *process)
{
	// /proc/PID has no mappings once the main thread has exited.
	const struct target *target = &process->target;
	bool is_complete = attach_mappings(context, process, target->pid) ||
			   attach_mappings(context, process, target->tid);
	for (size_t i = process->files.count; i-- > 0;) {
		struct attached_file *file = &process->files.items[i];
		if (is_complete && file->was_mapped && !file->is_mapped) {
			detach_file(context, file);
			*file = process->files.items[--process->files.count];
			continue;
		}
		file->was_mapped |= file->is_mapped;
		file->is_mapped = false;
	}
}

void attached_process_detach(struct attachment_context *context, struct attached_process *process)
{
	vec_foreach(file, &process->files)
		detach_file(context, file);
	vec_deinit(&process->files);
}
