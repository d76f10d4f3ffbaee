// replay SPOOL CPUS HZ SECONDS < STACKS: feeds the ring consumer, in real time, the records that
// CPUS busy CPUs would produce. Prints the sample count and the CPU time in nanoseconds.
//
// STACKS has one line per sample of a real recording: its depth, then each frame's file number and
// offset. Each simulated CPU runs a separate process with separate files.
#include <inttypes.h>
#include <stdio.h>

#include "common/clock.h"
#include "recorder/consumer/ring_consumer.h"

#define FILES_PER_CPU 8
#define ITERATIONS_PER_S 20

struct sample {
	struct sample_record header;
	struct user_frame frames[USER_FRAMES_MAX];
};

static struct worker_context worker_context;
static struct file_registry registry = { .worker_context = &worker_context };
static struct kernel_frames kernel;
static uint64_t period_ns;
static struct ring_consumer consumer = { .registry = &registry, .kernel = &kernel };
static VEC(struct sample *) recording;

static uint32_t read_number(void)
{
	char token[16];
	return scanf("%15s", token) == 1 ? strtoul(token, NULL, 10) : 0;
}

static size_t get_sample_size(const struct sample *s)
{
	return sizeof(s->header) + s->header.user_frames * sizeof(s->frames[0]);
}

static void read_recording(void)
{
	for (struct sample s = {}; (s.header.user_frames = read_number());) {
		for (int i = 0; i < s.header.user_frames; i++) {
			s.frames[i].file = read_number() % FILES_PER_CPU;
			s.frames[i].file_off = read_number();
		}
		void *copy = malloc(get_sample_size(&s));
		if (!copy || vec_push(&recording, memcpy(copy, &s, get_sample_size(&s))) < 0)
			abort();
	}
}

static void init_simulated_host(uint32_t cpus)
{
	static uint32_t last_used_s[FILE_SLOTS];
	static struct file_entry entries[FILE_SLOTS];
	registry.last_used_s = last_used_s;
	for (uint32_t i = 0; i < FILE_SLOTS; i++) {
		entries[i].spool = (struct spool_file){ { "/srv/program", BUNDLE_NOT_ELF }, true };
		registry.by_slot[i] = &entries[i];
	}
	for (uint32_t id = 1; id <= cpus; id++) {
		struct thread_record record = { RECORD_THREAD, id, id, id, .process_name = "busy" };
		ring_consumer_handle_record(&consumer, &record, sizeof(record));
	}
}

static void submit_sample(uint32_t cpu, uint64_t sample_index, uint64_t time_ns)
{
	static struct sample s;
	const struct sample *recorded =
		recording.items[(sample_index + 97ULL * cpu) % recording.count];
	uint32_t first_file =
		FILE_FIRST_SLOT + cpu * FILES_PER_CPU % (FILE_SLOTS - 2 * FILES_PER_CPU);
	s.header = recorded->header;
	s.header.thread = cpu + 1;
	s.header.value = period_ns;
	s.header.time_boot_ns = time_ns;
	for (int i = 0; i < s.header.user_frames; i++)
		s.frames[i] = (struct user_frame){ first_file + recorded->frames[i].file,
						   recorded->frames[i].file_off };
	ring_consumer_handle_record(&consumer, &s, get_sample_size(&s));
}

// Returns the number of samples submitted per CPU.
static uint64_t replay_samples(uint32_t cpus, uint64_t seconds)
{
	uint64_t start = clock_ns(CLOCK_BOOTTIME), sample_index = 0;
	for (uint64_t iteration = 1; iteration <= seconds * ITERATIONS_PER_S; iteration++) {
		uint64_t deadline_ns = start + iteration * NS_PER_S / ITERATIONS_PER_S;
		clock_nanosleep(
			CLOCK_BOOTTIME, TIMER_ABSTIME,
			&(struct timespec){ deadline_ns / NS_PER_S, deadline_ns % NS_PER_S }, NULL);
		for (uint64_t time_ns; (time_ns = start + sample_index * period_ns) < deadline_ns;
		     sample_index++)
			for (uint32_t cpu = 0; cpu < cpus; cpu++)
				submit_sample(cpu, sample_index, time_ns + cpu * period_ns / cpus);
		if (iteration % ITERATIONS_PER_S == 0)
			spool_writer_tick(consumer.spool);
	}
	return sample_index;
}

int main(int argc, char **argv)
{
	uint32_t cpus = strtoul(argv[2], NULL, 10);
	period_ns = NS_PER_S / strtoul(argv[3], NULL, 10);
	struct spool_options options = {
		argv[1],
		.period_ns = period_ns,
		.owner = -1,
		.group = -1,
		.host = { "id", "large", "amd64", "6.1", "boot", "1" },
	};
	read_recording();
	init_simulated_host(cpus);
	if (spool_writer_new(&options, &consumer.spool) < 0)
		return 1;

	uint64_t start_cpu_ns = clock_ns(CLOCK_PROCESS_CPUTIME_ID);
	uint64_t sample_count = cpus * replay_samples(cpus, strtoul(argv[4], NULL, 10));
	int r = spool_writer_finish(consumer.spool);
	printf("%" PRIu64 " %" PRIu64 "\n", sample_count,
	       clock_ns(CLOCK_PROCESS_CPUTIME_ID) - start_cpu_ns);
	return r < 0;
}
