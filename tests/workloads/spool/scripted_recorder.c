// The recorder's spool writer, driven by commands instead of BPF, with a simulated clock.
//
// Usage: scripted_recorder SPOOL MAX_BYTES START_UNIX_NS
//
// Each line of standard input records one second, and is answered once that is flushed:
//
//	PROGRAM_PATH CONTENT_ID CODE_OFFSET CODE_ADDRESS CODE_SIZE FRAME_OFFSET SAMPLES LOSSES
//
// The program is its own bundle, and its path is the thread's name. The answer is the state of the
// bundle. Sample i of a second, from 1, is at millisecond i. The end of the input is a clean stop.
#include <fcntl.h>
#include <inttypes.h>

#include "common/io.h"
#include "common/text.h"
#include "recorder/spool/async_io.h"
#include "recorder/spool/writer.h"

#define PROGRAMS_MAX 256

struct program {
	char path[256];
	struct spool_file file;
	struct spool_thread thread;
};

static uint64_t now_ns;

static uint64_t read_clock(clockid_t clock)
{
	return now_ns;
}

static int write_without_sync(const struct async_io_request *request)
{
	return request->bytes ? pwrite(request->fd, request->bytes, request->size, request->offset)
			      : 0;
}

static int store_bundle(struct spool_writer *w, const struct segment_file *file,
			enum bundle_state kind)
{
	_cleanup_close_ int fd = open(file->path, O_RDONLY);
	struct file_range range;
	struct spool_bundle bundle;
	return file_range_of(fd, &range)
		       ?: spool_bundle_begin(w, kind, range.size, &bundle)
		       ?: file_range_copy(&range, bundle.fd)
		       ?: spool_bundle_end(w, &bundle, kind, &file->content_id);
}

static void resolve_file(struct spool_writer *w, struct spool_file *file)
{
	struct segment_file *metadata = &file->metadata;
	metadata->bundle = spool_bundle_find(w, &metadata->content_id)
				   ?: store_bundle(w, metadata, BUNDLE_FULL) == 0 ? BUNDLE_FULL
			      : store_bundle(w, metadata, BUNDLE_NAMES) == 0	  ? BUNDLE_NAMES
										  : BUNDLE_NO_SPACE;
	file->resolved = true;
	spool_writer_resolve_file(w, file);
}

static struct program *get_program(const char *path, const char *content_id, struct code_range code)
{
	static struct program programs[PROGRAMS_MAX];
	struct program *program = programs;
	while (*program->path && !streq(program->path, path))
		program++;
	if (*program->path)
		return program;
	strcpy(program->path, path);
	program->thread = (struct spool_thread){
		{ 7, 0, 0, "shop", program->path, "/", "", "", "", "", "" }, 7, program->path
	};
	program->file.metadata =
		(struct segment_file){ program->path,
				       .identity = { .code = { code }, .code_count = 1 } };
	hex_decode(content_id, CONTENT_ID_SIZE, program->file.metadata.content_id.bytes);
	return program;
}

static bool record_second(struct spool_writer *w)
{
	char path[256], content_id[33];
	struct code_range code;
	unsigned offset, sample_count, loss_count;
	// NOLINTNEXTLINE(cert-err34-c): the test writes the input
	if (scanf("%255s %32s %" SCNu64 " %" SCNu64 " %" SCNu64 " %u %u %u", path, content_id,
		  &code.file_off, &code.elf_vaddr, &code.size, &offset, &sample_count,
		  &loss_count) != 8)
		return false;

	struct program *program = get_program(path, content_id, code);
	if (sample_count)
		resolve_file(w, &program->file);
	for (unsigned i = 1; i <= sample_count; i++)
		spool_writer_add_sample(
			w, &(struct spool_sample){
				   .time_boot_ns = now_ns + i * NS_PER_MS,
				   .value = NS_PER_MS,
				   .thread = &program->thread,
				   .frames = &(struct spool_frame){ &program->file, offset,
								    FRAME_NATIVE },
				   .frame_count = 1,
			   });
	spool_writer_count_lost(w, LOST_RING_FULL, loss_count);
	now_ns += NS_PER_S;
	spool_writer_tick(w);
	puts(bundle_state_name(program->file.metadata.bundle));
	return fflush(stdout) == 0;
}

int main(int argc, char **argv)
{
	now_ns = strtoull(argv[3], NULL, 10);
	struct spool_options options = {
		.path = argv[1],
		.max_bytes = strtoull(argv[2], NULL, 10),
		.period_ns = NS_PER_MS,
		.owner = -1,
		.group = -1,
		.host = { "id", "example", "amd64", "6.1.0", "boot", "0.1.0" },
		.clock = read_clock,
		.io_backend = write_without_sync,
	};
	_cleanup_(spool_writer_freep) struct spool_writer *w = NULL;
	if (spool_writer_new(&options, &w) < 0)
		return EXIT_FAILURE;
	spool_writer_mark_running(w);
	while (record_second(w))
		continue;
	return spool_writer_finish(w) < 0;
}
