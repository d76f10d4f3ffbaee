#include "recorder/examiner/runtimes/go/goroutines.h"

#include "common/binary/elf/relocations.h"
#include "recorder/examiner/runtimes/common/ranges.h"
#include "recorder/examiner/runtimes/go/variables.h"

#define GO_STRING_SIZE 16

// The idle states of the runtime's own goroutines, which its goroutine dump omits too, and the
// state of a goroutine that the garbage collector has suspended.
static const char *const IGNORED_WAIT_REASONS[] = {
	"GC sweep wait",   "GC scavenge wait", "GC worker (idle)",	    "finalizer wait",
	"force gc (idle)", "cleanup wait",     "GOMAXPROCS updater (idle)", "preempted",
};

static bool references_contain(const struct references *references, int64_t elf_vaddr)
{
	vec_foreach(reference, references)
		if (reference->value == elf_vaddr)
			return true;
	return false;
}

// allgadd() appends to allgs, so it accesses the slice's pointer, length and capacity.
static uint64_t find_allgs(struct go_table *table)
{
	_cleanup_vec_ struct references references = {};
	go_collect_variable_references(table, "runtime.allgadd", &references);
	vec_foreach(reference, &references)
		if (references_contain(&references, reference->value + 8) &&
		    references_contain(&references, reference->value + 16))
			return reference->value;
	return 0;
}

// Returns whether `elf_vaddr` holds strings with the lengths of the first wait reasons, which are
// the same in every release.
static bool is_wait_reason_table(const struct elf *elf, uint64_t elf_vaddr)
{
	static const char *const first[] = { "", "GC assist marking", "IO wait" };
	uint8_t bytes[ARRAY_SIZE(first) * GO_STRING_SIZE];
	bool matches = elf_read_vaddr(elf, elf_vaddr, sizeof(bytes), bytes) == 0;
	struct cursor c = cursor_of(bytes, sizeof(bytes));
	for (size_t i = 0; matches && i < ARRAY_SIZE(first); i++) {
		cursor_le64(&c);
		matches = cursor_le64(&c) == strlen(first[i]);
	}
	return matches;
}

static uint64_t find_wait_reasons(struct go_table *table)
{
	// The second function is usually inlined into the first.
	static const char *const users[] = { "runtime.goroutineheader",
					     "runtime.waitReason.String" };
	for (size_t i = 0; i < ARRAY_SIZE(users); i++) {
		_cleanup_vec_ struct references references = {};
		go_collect_variable_references(table, users[i], &references);
		vec_foreach(reference, &references)
			if (is_wait_reason_table(table->elf, reference->value))
				return reference->value;
	}
	return 0;
}

static bool is_ignored_reason(const struct elf *elf, uint64_t elf_vaddr, uint64_t size)
{
	char text[GO_WAIT_REASON_BYTES_MAX + 1] = "";
	if (size >= sizeof(text) || elf_read_vaddr(elf, elf_vaddr, size, text) < 0)
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(IGNORED_WAIT_REASONS); i++)
		if (streq(text, IGNORED_WAIT_REASONS[i]))
			return true;
	return false;
}

// The table's length is unknown, so this also reads what follows it. No goroutine has those
// numbers.
static uint64_t find_ignored_reasons(const struct elf *elf, uint64_t table_vaddr)
{
	const struct elf_segment *segment = elf_find_load_segment(elf, table_vaddr);
	uint8_t bytes[GO_WAIT_REASONS_MAX * GO_STRING_SIZE];
	size_t size = MIN(sizeof(bytes), segment->elf_vaddr + segment->file_size - table_vaddr);
	_cleanup_(elf_relocations_deinit) struct elf_relocations relocations = {};
	if (elf_read_vaddr(elf, table_vaddr, size, bytes) < 0 ||
	    elf_relocations_init(&relocations, elf) < 0)
		return 0;
	elf_relocations_apply(&relocations, table_vaddr, bytes, size);

	uint64_t mask = 0;
	struct cursor c = cursor_of(bytes, size);
	for (unsigned reason = 0; c.left >= GO_STRING_SIZE; reason++) {
		uint64_t text_vaddr = cursor_le64(&c);
		mask |= (uint64_t)is_ignored_reason(elf, text_vaddr, cursor_le64(&c)) << reason;
	}
	return mask;
}

void go_locate_goroutines(struct go_table *table, const struct table *t, struct go_layout *layout)
{
	uint64_t allgs = find_allgs(table), wait_reasons = allgs ? find_wait_reasons(table) : 0;
	if (!wait_reasons)
		return;
	layout->allgs = table_get_mapping_offset(t, allgs);
	layout->wait_reasons = table_get_mapping_offset(t, wait_reasons);
	layout->ignored_wait_reasons = find_ignored_reasons(table->elf, wait_reasons);
	struct go_function f;
	if (go_table_find_function_by_name(table, "runtime.gcenable", &f))
		layout->gcenable = get_symbol_range(
			t, &(struct elf_symbol){ .elf_vaddr = f.elf_vaddr, .size = f.size });
}
