// Parses arbitrary bytes as a Go binary or bundle: symbolizes, builds an unwind table and builds a
// bundle. Also finds the allocation sites of any ELF file.
#include <sys/mman.h>

#include "common/binary/go/frames.h"
#include "recorder/examiner/probes/allocation_sites.h"
#include "recorder/examiner/runtimes/go/go.h"
#include "recorder/examiner/table_builder.h"

#define FUNCTIONS_MAX 64

static void symbolize_sampled_functions(struct go_table *t)
{
	_cleanup_(go_resolver_deinit) struct go_resolver resolver = { t };
	struct go_frame frames[GO_FRAMES_MAX];
	uint32_t step = t->function_count / FUNCTIONS_MAX + 1;
	for (uint32_t i = 0; i < t->function_count; i += step) {
		uint64_t entry = go_table_get_entry_vaddr(t, i),
			 size = go_table_get_entry_vaddr(t, i + 1) - entry;
		for (uint64_t eighth = 8; eighth--;) {
			size_t count = go_resolve(&resolver, entry + size * eighth / 8, frames);
			while (count--)
				if (strlen(frames[count].function) + strlen(frames[count].file) >
				    2 * t->region.file.size)
					abort();
		}
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	_cleanup_close_ int fd = memfd_create("input", MFD_CLOEXEC);
	_cleanup_(elf_freep) struct elf *elf = NULL;
	_cleanup_(go_table_freep) struct go_table *table = NULL;
	if (write_all(fd, data, size) < 0 || elf_new(&(struct file_range){ fd, 0, size }, &elf) < 0)
		return 0;
	if (elf->word_size == 8)
		allocation_sites_find(elf, &(struct allocation_sites){});
	if (go_table_new(elf, &table) < 0)
		return 0;
	symbolize_sampled_functions(table);
	if (elf->word_size != 8) // the examiner rejects 32-bit files
		return 0;

	_cleanup_(table_deinit) struct table rules = {};
	_cleanup_(elf_writer_deinit) struct elf_writer bundle = { .header_template = elf };
	table_build(elf, &rules);
	go_add_to_bundle(elf, &bundle);
	return 0;
}
