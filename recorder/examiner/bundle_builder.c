#include "recorder/examiner/bundle_builder.h"

#include "common/binary/dwarf/header.h"
#include "common/binary/elf/debug_link.h"
#include "common/binary/elf/identify.h"
#include "common/binary/strip/strip.h"
#include "recorder/examiner/bundle/function_bounds.h"
#include "recorder/examiner/runtimes/runtimes.h"

static int select_sections(struct elf_writer *w, const struct elf *debug, bool with_debug_data)
{
	int r = strip_select_sections(w, debug, with_debug_data);
	return r ?: function_bounds_add(w) ?: runtimes_add_to_bundle(w->header_template, w);
}

bool debug_file_matches(const struct elf *elf, const struct elf *debug)
{
	struct debug_link link = elf_read_debug_link(elf);
	if (*link.name)
		return debug_link_matches(&link, debug);

	struct file_identity a, b;
	return elf_identify(elf, &a) == 0 && elf_identify(debug, &b) == 0 && a.gnu_build_id_size &&
	       a.gnu_build_id_size == b.gnu_build_id_size &&
	       memcmp(a.gnu_build_id, b.gnu_build_id, a.gnu_build_id_size) == 0;
}

int bundle_describe(const struct elf *elf, const struct elf *debug, struct bundle_info *ret)
{
	_cleanup_(elf_writer_deinit) struct elf_writer w = { .header_template = elf };
	*ret = (struct bundle_info){ .extra_is_debug_file = debug != NULL };
	int r = elf_identify(elf, &ret->identity) ?: select_sections(&w, debug, true);
	if (r < 0)
		return r;
	snprintf(ret->debug_link, sizeof(ret->debug_link), "%s", elf_read_debug_link(elf).name);

	ret->full_bundle_size = strip_get_size_limit(&w);
	strip_omit_debug_data(&w);
	ret->names_bundle_size = strip_get_size_limit(&w);
	ret->has_debug_data =
		elf_has_dwarf(debug ?: elf) && ret->full_bundle_size > ret->names_bundle_size;
	return 0;
}

int bundle_write(const struct elf *elf, const struct elf *debug, bool with_debug_data, int fd)
{
	_cleanup_(elf_writer_deinit) struct elf_writer w = { .header_template = elf };
	return select_sections(&w, debug, with_debug_data) ?: strip_write(&w, NULL, fd);
}
