// Symbolizes addresses in a fuzzer-generated ELF file, and validates every result.
#pragma once

#include <fcntl.h>

#include "uploader/symbolizer/object.h"

static char directory[] = "/tmp/bobbin-fuzz-XXXXXX";
static char *program_path, *package_path;

static void remove_files(void)
{
	unlink(program_path);
	unlink(package_path);
	rmdir(directory);
}

// The file also serves as its own .dwp file.
static struct symbol_file *open_as_program(const void *bytes, size_t size)
{
	static int fd = -1;
	if (fd < 0) {
		if (!mkdtemp(directory) || asprintf(&program_path, "%s/program", directory) < 0 ||
		    asprintf(&package_path, "%s.dwp", program_path) < 0 ||
		    symlink(program_path, package_path) < 0)
			abort();
		fd = open(program_path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
		atexit(remove_files);
		unsetenv("DEBUGINFOD_URLS");
	}
	if (pwrite(fd, bytes, size, 0) != (ssize_t)size || ftruncate(fd, size) < 0)
		abort();
	struct symbol_file *file = NULL;
	symbol_file_open(program_path, &file);
	return file;
}

static void check_result(const struct query_result *a, bool no_inlines)
{
	assert(a->block && a->frame_count <= (no_inlines ? 1 : INLINE_DEPTH_MAX));
	for (size_t i = 0; i < a->frame_count; i++) {
		const struct source_frame *f = &a->frames[i];
		assert(MAX(f->function, f->file) < a->block->string_count);
		assert(strlen(result_block_get_display_string(a->block, f->function)) ==
		       a->block->strings[f->function].display_size);
	}
}

// Runs two batches, because the second uses the indexes that the first has built.
static void symbolize_addresses(const void *bytes, size_t size, bool no_inlines)
{
	_cleanup_(symbol_file_freep) struct symbol_file *file = open_as_program(bytes, size);
	_cleanup_(symbol_context_deinit) struct symbol_context context = {
		.options = { .no_inlines = no_inlines, .no_cache = true }
	};
	_cleanup_(object_freep) struct object *object = NULL;
	if (!file || object_new(&context, &file, (struct object_origin){}, &object) < 0)
		return;

	_cleanup_(result_store_deinit) struct result_store store = {};
	for (uint64_t stride = 61; stride > 1; stride /= 8) {
		_cleanup_(query_deinit) struct query q = {};
		for (uint64_t address = 0x1000; address < 0x1400; address += stride)
			query_add(&q, address);
		if (object_resolve_query(object, &store, &q) < 0)
			abort();
		vec_foreach(result, &q.results)
			check_result(result, no_inlines);
	}
}
