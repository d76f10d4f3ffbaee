#include "recorder/examiner/probes/usdt.h"

#include "recorder/examiner/probes/cpu.h"

#define NT_STAPSDT 3

// A note holds the link-time addresses of the probe, of .stapsdt.base and of the semaphore,
// followed by three strings.
static struct usdt_probe parse_note(struct cursor note, const struct elf_section *base)
{
	uint64_t address = cursor_le64(&note), linked_base = cursor_le64(&note);
	uint64_t semaphore = cursor_le64(&note);
	uint64_t bias = base ? base->elf_vaddr - linked_base : 0;
	struct usdt_probe probe = { address + bias, semaphore ? semaphore + bias : 0 };
	probe.provider = cursor_string(&note);
	probe.name = cursor_string(&note);
	probe.arguments = cursor_string(&note);
	return probe;
}

int usdt_visit_probes(const struct elf *elf, usdt_visitor visit, void *context)
{
	const struct elf_section *section = elf_find_section_by_name(elf, ".note.stapsdt");
	const struct elf_section *base = elf_find_section_by_name(elf, ".stapsdt.base");
	_cleanup_(buffer_deinit) struct buffer bytes = {};
	int r = section ? elf_read_section(elf, section, &bytes) : 0;

	struct cursor notes = buffer_cursor(&bytes), note;
	while (r == 0 && elf_find_note(notes, 4, "stapsdt", NT_STAPSDT, &note)) {
		notes = cursor_at(notes, roundup(note.pos - notes.pos + note.left, 4));
		struct usdt_probe probe = parse_note(note, base);
		r = visit(elf, &probe, context);
	}
	return r;
}

// An argument is SIZE@OPERAND. A negative size denotes a signed type.
static bool take_argument(const char **text, struct probe_argument *ret)
{
	int64_t size = 0;
	*text += strspn(*text, " ");
	take_text(text, "-");
	if (!take_integer(text, &size) || size < 1 || size > 8 || !take_text(text, "@"))
		return false;
	*ret = make_register_argument(PT_REGS_NONE);
	ret->size = size;
	return cpu_take_usdt_operand(text, ret) && (!**text || **text == ' ');
}

bool usdt_parse_argument(const char *arguments, size_t index, struct probe_argument *ret)
{
	for (size_t i = 0; i <= index; i++)
		if (!take_argument(&arguments, ret))
			return false;
	return true;
}
