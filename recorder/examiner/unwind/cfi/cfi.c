#include "recorder/examiner/unwind/cfi/cfi.h"

#include "common/binary/elf/decompress.h"
#include "recorder/examiner/unwind/cfi/program.h"

#define CFI_BYTES_MAX (512 * MIB)

struct cfi_source {
	struct rule_source source;
	struct buffer bytes;
	struct cfi_section section;
	struct cie cie;
};

static void cfi_source_free(struct rule_source *source)
{
	buffer_deinit(&((struct cfi_source *)source)->bytes);
	free(source);
}

static void cfi_add_rows(struct rule_source *source, const struct span *span, struct table *t)
{
	struct cfi_source *s = (struct cfi_source *)source;
	uint64_t offset = span->cookie;
	struct fde fde;
	if (cfi_read_entry(&s->section, &offset, &s->cie, &fde) > 0)
		cfi_execute_fde(&s->section, &s->cie, &fde, t);
}

static int add_section(struct table *t, const struct elf_section *section, bool is_eh_frame)
{
	struct cfi_source *s = calloc(1, sizeof(*s));
	if (!s)
		return -ENOMEM;
	s->source = (struct rule_source){ cfi_add_rows, cfi_source_free };
	int r = table_add_source(t, &s->source)
			?: elf_read_section_decompressed(t->elf, section, CFI_BYTES_MAX, &s->bytes);
	if (r < 0)
		return r;
	s->section =
		(struct cfi_section){ buffer_cursor(&s->bytes), section->elf_vaddr, is_eh_frame };

	// Without a section header, only the zero-length terminator marks the end of the data.
	bool needs_terminator = !*section->name;
	for (uint64_t offset = 0, next = 0; r >= 0; offset = next) {
		struct fde fde;
		r = cfi_read_entry(&s->section, &next, &s->cie, &fde);
		if (r > 0 && fde.elf_vaddr) // the linker leaves discarded functions at 0
			table_add_span(t, fde.elf_vaddr, fde.size, offset);
		if (needs_terminator && next == offset + 4)
			break;
	}
	return 0;
}

// Section headers are optional at run time. Without them, .eh_frame_hdr has the address of
// .eh_frame.
static int find_via_eh_frame_hdr(const struct elf *elf, struct elf_section *ret)
{
	const struct elf_segment *header = elf_find_segment_by_type(elf, PT_GNU_EH_FRAME);
	uint8_t bytes[12];
	if (!header || elf_read_vaddr(elf, header->elf_vaddr, sizeof(bytes), bytes) < 0)
		return -EBADMSG;

	struct cfi_section s = { cursor_of(bytes, sizeof(bytes)), header->elf_vaddr, true };
	struct cursor c = cursor_at(s.bytes, 4);
	uint64_t elf_vaddr = cfi_take_pointer(&s, &c, bytes[1]);
	const struct elf_segment *load = elf_find_load_segment(elf, elf_vaddr);
	if (bytes[0] != 1 || c.failed || !load)
		return -EBADMSG;

	uint64_t offset = elf_vaddr - load->elf_vaddr;
	*ret = (struct elf_section){ .name = "",
				     .elf_vaddr = elf_vaddr,
				     .file_off = load->file_off + offset,
				     .size = MIN(load->file_size - offset, CFI_BYTES_MAX) };
	return 0;
}

int cfi_add_eh_frame(struct table *t)
{
	const struct elf_section *section = elf_find_section_by_name(t->elf, ".eh_frame");
	struct elf_section located;
	if (section)
		return add_section(t, section, true);
	return find_via_eh_frame_hdr(t->elf, &located) ?: add_section(t, &located, true);
}

int cfi_add_debug_frame(struct table *t)
{
	const struct elf_section *section =
		elf_find_section_by_name(t->elf, ".debug_frame")
			?: elf_find_section_by_name(t->elf, ".zdebug_frame");
	return section ? add_section(t, section, false) : 0;
}
