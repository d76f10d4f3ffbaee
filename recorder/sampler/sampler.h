// Owns the BPF programs and the ring buffer that they write to.
#pragma once

#include "recorder/config/config.h"

struct examiner_client;
struct loader;
struct sampler;
struct sampler_bpf;

// A target process and one of its threads, through which its /proc entries are accessible.
struct target {
	uint32_t pid, tid;
};

struct target_list {
	struct target *items;
	size_t count, capacity;
};

typedef int (*record_handler)(void *context, void *record, size_t size);

// Loads the programs, runs a self-test against this kernel, and opens the perf events, disabled.
// `runtimes` is a bit mask of the runtimes to load initially. The sampler is never freed. Logs its
// own errors.
int sampler_new(const struct config *config, uint32_t runtimes, record_handler handler,
		void *context, struct sampler **ret);

// Marks the process `pidfd` as a target, effective from its exec.
int sampler_mark_command(struct sampler *s, int pidfd);

// Marks the running processes that match the target filter, and appends one thread of each to
// `ret`.
int sampler_find_targets(struct sampler *s, struct target_list *ret);

// Attaches the programs for --off-cpu and --probe. Logs its own errors. Detach them before exiting,
// even after an error, or the definitions of uprobes remain in the kernel.
int sampler_attach_events(struct sampler *s, const struct config *config, pid_t command_pid,
			  struct examiner_client *examiner);
void sampler_detach_events(struct sampler *s);

const struct sampler_bpf *sampler_get_bpf_object(const struct sampler *s);

// Frees the libbpf object, about 1 MiB. Afterwards sampler_print_programs() cannot be called, nor
// any function above except sampler_detach_events().
int sampler_release_bpf_object(struct sampler *s);

// Tells BPF that process `pid` maps a JIT runtime at `address`, since its stacks may rarely contain
// a frame in that file.
void sampler_register_jit(struct sampler *s, uint32_t pid, uint64_t address);

// Samples the threads that are off-CPU and have been for at least `min_age_ns`. Blocks. Only one
// thread may call it at a time.
void sampler_scan_off_cpu(struct sampler *s, uint64_t min_age_ns);

// Scans the targets' page tables (bpf/events/resident.h). Blocks, and only one thread may call it
// at a time.
void sampler_scan_resident_memory(struct sampler *s);

// Like sampler_scan_off_cpu(), for the parked goroutines of the targets.
void sampler_scan_goroutines(struct sampler *s, const struct goroutine_scan_request *request);

int sampler_start(struct sampler *s);
void sampler_stop(struct sampler *s);

// Sleeps for a random part of one period. A command that started with the timers would have no
// samples in its first period.
void sampler_wait_for_random_phase(struct sampler *s);

// Changes the timers' period if sampler_get_reschedule_time(), in CLOCK_MONOTONIC, has passed. See
// timer_schedule.h.
void sampler_reschedule_timers(struct sampler *s);
uint64_t sampler_get_reschedule_time(const struct sampler *s);

// Call it once per second. Reopens the perf events of hotplugged CPUs, and logs and returns an
// error if one of them cannot be sampled.
int sampler_tick(struct sampler *s);

// The descriptor is for poll(). Draining passes each record to the record_handler.
int sampler_get_ring_fd(const struct sampler *s);
void sampler_drain_ring(struct sampler *s);

struct shared *sampler_get_shared(const struct sampler *s);
struct loader *sampler_get_loader(struct sampler *s);
int sampler_get_slabs_fd(const struct sampler *s);
uint64_t sampler_get_map_bytes(const struct sampler *s); // includes all runtimes, excludes slabs
void sampler_print_programs(const struct sampler *s);

// Runs a BPF program once on the calling thread, and returns its return value.
int sampler_run_program(int program_fd, uint64_t first, uint64_t second);

// Fills `ret` with the record that BPF would send if a target had mapped `fd`. With `claim`, also
// assigns a slot and an id. Thread-safe; may block on the file's file system.
int sampler_describe_file(struct sampler *s, int fd, bool claim, struct file_record *ret);
