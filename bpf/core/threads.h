// Thread records identify the thread of a sample. One is sent before the thread's first sample, and
// again whenever its contents change.
#pragma once

#include "bpf/core/hash.h"
#include "bpf/core/paths.h"

#define ENVIRONMENT_ITERATIONS_MAX 8192
#define ENVIRONMENT_WORDS 64
#define AUXV_WORDS 64 // above the kernel's AT_VECTOR_SIZE
#define AT_EXECFN 31
#define EACH_BYTE 0x0101010101010101ULL
#define SERVICE_VARIABLE "OTEL_SERVICE_NAME="
#define SERVICE_VARIABLE_SIZE (sizeof(SERVICE_VARIABLE) - 1)

struct thread_scratch {
	struct thread_record record;
	char text[3 * PATH_BYTES + TITLE_BYTES + SERVICE_NAME_BYTES];
	__u64 title[TITLE_BYTES / 8];
	union {
		struct reversed_path path;
		char variable[SERVICE_VARIABLE_SIZE + SERVICE_NAME_BYTES];
		char chunk[8 * ENVIRONMENT_WORDS + 8];
		__u64 auxv[AUXV_WORDS];
		char invoked_path[PATH_BYTES];
	};
	__u64 env_pos, env_end;
	bool at_variable;
};

// Advances s->env_pos to the next variable that has the first letter of SERVICE_VARIABLE, or to the
// end of one chunk. Returns false if the read fails.
static __always_inline bool environment_skip(struct thread_scratch *s)
{
	__u64 size = s->env_end - s->env_pos;
	barrier_var(size);
	if (size > 8 * ENVIRONMENT_WORDS + 1)
		size = 8 * ENVIRONMENT_WORDS + 1;
	if (user_read(s->chunk, size, (void *)s->env_pos))
		return false;
#pragma nounroll
	for (int i = 0; i < ENVIRONMENT_WORDS; i++) {
		const char *bytes = s->chunk + 8 * i;
		__u64 x =
			*(__u64 *)bytes | (*(__u64 *)(bytes + 1) ^ SERVICE_VARIABLE[0] * EACH_BYTE);
		__u64 zeros = (x - EACH_BYTE) & ~x & EACH_BYTE << 7;
		// The top byte of the product is the byte count up to the first match.
		if (zeros) {
			s->env_pos += ((zeros & -zeros) >> 7) * 0x0102030405060708 >> 56;
			s->at_variable = true;
			break;
		}
		s->env_pos += 8;
	}
	return true;
}

// Linux 5.15 has no bpf_strncmp(). A shorter string differs at its NUL.
static __always_inline bool is_service_variable(const char *variable)
{
	char difference = 0;
#pragma unroll
	for (__u32 i = 0; i < SERVICE_VARIABLE_SIZE; i++)
		difference |= variable[i] ^ SERVICE_VARIABLE[i];
	return !difference;
}

static long environment_callback(__u32 index, struct thread_scratch **context)
{
	struct thread_scratch *s = *context;
	if (s->env_pos >= s->env_end)
		return 1;
	if (!s->at_variable)
		return !environment_skip(s);

	s->at_variable = false;
	long size = user_read_string(s->variable, sizeof(s->variable), (void *)s->env_pos);
	if (size <= 0 || !is_service_variable(s->variable))
		return size <= 0;
	s->record.service_size = size - 1 - SERVICE_VARIABLE_SIZE;
	return 1;
}

// Copies `size` bytes to `offset` in the record's text, and returns the new end offset.
static __always_inline __u64 text_append(struct thread_scratch *s, __u64 offset, const void *bytes,
					 __u64 size, __u64 size_limit)
{
	barrier_var(offset);
	barrier_var(size);
	if (size >= size_limit || offset > sizeof(s->text) - size_limit)
		return offset;
	bpf_probe_read_kernel(s->text + offset, size, bytes);
	return offset + size;
}

// Copies the path that was passed to execve() to s->invoked_path, and returns its length, or 0.
// Unlike argv[0], that string is not overwritten by setproctitle().
static __always_inline __u32 thread_read_invoked_path(struct thread_scratch *s, __u64 mm)
{
	if (bpf_probe_read_kernel(s->auxv, sizeof(s->auxv),
				  (void *)mm + bpf_core_field_offset(struct mm_struct, saved_auxv)))
		return 0;
	__u64 address = 0;
#pragma nounroll
	for (int i = 0; i < AUXV_WORDS && s->auxv[i] && !address; i += 2)
		address = s->auxv[i] == AT_EXECFN ? s->auxv[i + 1] : 0;
	long size = address ? user_read_string(s->invoked_path, PATH_BYTES, (void *)address) : 0;
	return size > 0 && size < PATH_BYTES ? size - 1 : 0;
}

// Copies argv[0] to s->title, and returns its hash.
static __always_inline __u64 thread_read_title(struct thread_scratch *s, __u64 mm)
{
	__builtin_memset(s->title, 0, sizeof(s->title));
	void *address = (void *)BPF_CORE_READ((struct mm_struct *)mm, arg_start);
	long size = address ? user_read_string(s->title, sizeof(s->title), address) : 0;
	s->record.title_size = size > 0 ? size - 1 : 0;
	__u64 hash = 0;
#pragma nounroll
	for (int i = 0; i < TITLE_BYTES / 8 && s->title[i]; i++)
		hash = hash_word(hash, s->title[i]);
	return hash;
}

// The caller has read the title if it is requested, and has set the record's process and thread
// names. Returns the record's serial number, or 0 if it was not sent.
BPF_GLOBAL_FUNC __u32 thread_record_send(struct thread_scratch *s)
{
	if (!s)
		return 0;
	struct task_struct *task = get_sampled_task();
	struct task_struct *leader = BPF_CORE_READ(task, group_leader);
	struct mm_struct *mm = BPF_CORE_READ(task, mm);
	struct thread_record *record = &s->record;

	record->type = RECORD_THREAD;
	record->pid = task_get_pid(leader);
	record->tid = task_get_pid(task);
	record->start_boot_ns = BPF_CORE_READ(leader, start_boottime);
	record->exec_count = BPF_CORE_READ(task, self_exec_id);

	file_read_path((__u64)BPF_CORE_READ(mm, exe_file), &s->path);
	record->executable_size = s->path.size;
	record->executable_truncated = s->path.truncated;
	__u64 size = text_append(s, 0, s->path.components, s->path.size, PATH_BYTES);

	cgroup_read_path(&s->path);
	record->cgroup_size = s->path.size;
	record->cgroup_truncated = s->path.truncated;
	size = text_append(s, size, s->path.components, s->path.size, PATH_BYTES);

	record->invoked_path_size = thread_read_invoked_path(s, (__u64)mm);
	size = text_append(s, size, s->invoked_path, record->invoked_path_size, PATH_BYTES);
	if (settings.process_titles)
		size = text_append(s, size, s->title, record->title_size, TITLE_BYTES);
	else
		record->title_size = 0;

	// This is the only environment variable that leaves the kernel.
	record->service_size = 0;
	s->env_pos = BPF_CORE_READ(mm, env_start);
	s->env_end = BPF_CORE_READ(mm, env_end);
	s->at_variable = true;
	struct thread_scratch *context = s;
	bpf_loop(ENVIRONMENT_ITERATIONS_MAX, environment_callback, &context, 0);
	size = text_append(s, size, s->variable + SERVICE_VARIABLE_SIZE, record->service_size,
			   SERVICE_NAME_BYTES);

	if (has_pending_page_copies())
		return 0;
	record->serial = __sync_fetch_and_add(&shared.thread_serial, 1) + 1;
	return ring_send(record, sizeof(*record) + size, false) ? record->serial : 0;
}

// Returns the serial number of a current thread_record for the sampled task, sending one if
// necessary, or 0 if the ring is full.
static __always_inline __u32 thread_get_serial(struct task_struct *task, struct task_state *state,
					       struct thread_scratch *s)
{
	const __u64 *process = (void *)task->group_leader->comm, *thread = (void *)task->comm;
	__u64 names[4] = { process[0], process[1], thread[0], thread[1] };
	__u64 mm = (__u64)task->mm, cgroups = (__u64)task->cgroups;

	__u64 changed = (names[0] ^ state->names[0]) | (names[1] ^ state->names[1]) |
			(names[2] ^ state->names[2]) | (names[3] ^ state->names[3]) |
			(task->self_exec_id ^ state->exec_id) | (mm != state->mm) |
			(cgroups != state->cgroups);
	if (settings.process_titles) {
		__u64 title_hash = thread_read_title(s, (__u64)BPF_CORE_READ(task, mm));
		changed |= title_hash ^ state->title_hash;
		state->title_hash = title_hash;
	}
	// An exiting task releases its mm first, and keeps its previous record.
	bool is_exiting = state->mm && !mm;
	if (!unlikely(!state->serial ||
		      shared.thread_serial - state->serial >= THREAD_REFRESH_AGE ||
		      (changed && !is_exiting)))
		return state->serial;

	__builtin_memcpy(s->record.process_name, names, 2 * COMM_BYTES);
	__builtin_memcpy(state->names, names, sizeof(names));
	state->mm = mm;
	state->mapping_cache.count = 0;
	state->next_otel_search_ns = 0;
	state->cgroups = cgroups;
	// During an exec the environment is not set up yet, so force another record later.
	state->exec_id = BPF_CORE_READ_BITFIELD(task, in_execve) ? 0 : task->self_exec_id;
	state->serial = thread_record_send(s);
	return state->serial;
}
