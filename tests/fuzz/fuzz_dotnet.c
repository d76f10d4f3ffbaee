// Parses the input as a file of .NET assemblies: builds its unwind table and its bundle, and then
// symbolizes addresses with that bundle.
#include <sys/mman.h>

#include "format/runtimes/dotnet.h"
#include "recorder/examiner/runtimes/dotnet/dotnet.h"
#include "recorder/examiner/runtimes/dotnet/image.h"
#include "recorder/examiner/table_builder.h"
#include "uploader/symbolizer/sources/dotnet.h"

static void symbolize_fixed_addresses(int fd)
{
	static const uint64_t addresses[] = { 0x400, 0x4000, 0x8000, DOTNET_METHODS + 1,
					      DOTNET_METHODS + 20 };
	_cleanup_(elf_freep) struct elf *elf = NULL;
	_cleanup_(lookup_deinit) struct lookup l = { addresses, ARRAY_SIZE(addresses) };
	struct file_range file;
	if (file_range_of(fd, &file) == 0 && elf_new(&file, &elf) == 0 && lookup_init(&l) == 0)
		dotnet_symbols_lookup(elf, &l);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	_cleanup_close_ int fd = memfd_create("input", MFD_CLOEXEC);
	_cleanup_close_ int bundle_fd = memfd_create("bundle", MFD_CLOEXEC);
	_cleanup_(elf_freep) struct elf *elf = NULL;
	if (write_all(fd, data, size) < 0 ||
	    elf_new_with_images(&(struct file_range){ fd, 0, size }, &elf) < 0 ||
	    elf->word_size != 8)
		return 0;
	symbolize_fixed_addresses(fd);

	_cleanup_(table_deinit) struct table rules = {};
	_cleanup_(elf_writer_deinit) struct elf_writer bundle = { .header_template = elf };
	table_build(elf, &rules);
	if (vec_push(&bundle.sections, (struct output_section){ .header.name = "" }) == 0 &&
	    dotnet_add_to_bundle(elf, &bundle) == 0 && elf_writer_write(&bundle, bundle_fd) == 0)
		symbolize_fixed_addresses(bundle_fd);
	return 0;
}
