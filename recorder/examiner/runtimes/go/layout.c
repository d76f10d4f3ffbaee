#include "recorder/examiner/runtimes/go/layout.h"

#include "common/binary/elf/relocations.h"
#include "recorder/examiner/runtimes/go/cpu.h"
#include "recorder/examiner/runtimes/go/goroutines.h"

// The build info header is documented in Go's debug/buildinfo package.
#define BUILD_INFO_MAGIC "\xff Go buildinf:"
#define BUILD_INFO_HEADER_SIZE 32
#define BUILD_INFO_INLINE 2
#define VERSION_MAX 64
#define PROLOGUE_BYTES_MAX 16 // of a function without a stack check

// Offsets from runtime/runtime2.go of each release. A row applies up to the next row's release.
// clang-format off
static const struct {
	unsigned release;
	struct go_layout layout;
} LAYOUTS[] = {
	{ 16, { .m_curg = 192, .g_sched_lr = 96, .g_status = 144, .g_labels = 344, .label_form = GO_LABELS_MAP } },
	{ 17, { .m_curg = 192, .g_sched_lr = 96, .g_status = 144, .g_labels = 360, .label_form = GO_LABELS_MAP } },
	{ 21, { .m_curg = 192, .g_sched_lr = 96, .g_status = 144, .g_labels = 344, .label_form = GO_LABELS_MAP } },
	{ 23, { .m_curg = 192, .g_sched_lr = 96, .g_status = 152, .g_labels = 352, .label_form = GO_LABELS_MAP } },
	{ 24, { .m_curg = 192, .g_sched_lr = 96, .g_status = 152, .g_labels = 352, .label_form = GO_LABELS_SLICE } },
	{ 25, { .m_curg = 184, .g_sched_lr = 88, .g_status = 144, .g_labels = 344, .label_form = GO_LABELS_SLICE } },
	{ 26, { .m_curg = 184, .g_sched_lr = 88, .g_status = 144, .g_labels = 352, .label_form = GO_LABELS_SLICE } },
};
// clang-format on

static uint64_t read_pointer(const struct elf_relocations *r, uint64_t elf_vaddr)
{
	uint8_t bytes[8];
	if (elf_read_vaddr(r->elf, elf_vaddr, sizeof(bytes), bytes) < 0)
		return 0;
	elf_relocations_apply(r, elf_vaddr, bytes, sizeof(bytes));
	struct cursor c = cursor_of(bytes, sizeof(bytes));
	return cursor_le64(&c);
}

// Before Go 1.18, the header points at a Go string.
static void read_indirect_version(const struct elf *elf, uint64_t pointer_vaddr,
				  char ret[VERSION_MAX])
{
	_cleanup_(elf_relocations_deinit) struct elf_relocations r = {};
	if (elf_relocations_init(&r, elf) < 0)
		return;
	uint64_t string = read_pointer(&r, pointer_vaddr), size = read_pointer(&r, string + 8);
	if (elf_read_vaddr(elf, read_pointer(&r, string), MIN(size, VERSION_MAX - 1), ret) < 0)
		*ret = 0;
}

static unsigned parse_build_info(const struct elf *elf, struct cursor c, uint64_t elf_vaddr)
{
	char version[VERSION_MAX] = "";
	struct cursor header = cursor_split(&c, BUILD_INFO_HEADER_SIZE);
	cursor_take(&header, strlen(BUILD_INFO_MAGIC) + 1); // and the size of a pointer
	if (cursor_u8(&header) & BUILD_INFO_INLINE) {
		uint64_t size = cursor_uleb(&c);
		cursor_copy(&c, version, MIN(size, sizeof(version) - 1));
	} else {
		read_indirect_version(elf, elf_vaddr + BUILD_INFO_HEADER_SIZE - header.left,
				      version);
	}

	// Such as "go1.24.3", "go1.25rc1" and "devel go1.26-abcdef".
	const char *number = strstr(version, "go1.");
	return number ? MIN(strtoul(number + 4, NULL, 10), 9999) : 0;
}

static unsigned search_build_info(const struct elf *elf, uint64_t file_off, uint64_t elf_vaddr,
				  uint64_t size)
{
	_cleanup_(buffer_deinit) struct buffer data = {};
	if (elf_read(elf, file_off, MIN(size, 16 * MIB), &data) < 0 || !data.size)
		return 0;
	const uint8_t *magic =
		memmem(data.data, data.size, BUILD_INFO_MAGIC, strlen(BUILD_INFO_MAGIC));
	if (!magic)
		return 0;
	size_t offset = magic - data.data;
	return parse_build_info(elf, cursor_at(buffer_cursor(&data), offset), elf_vaddr + offset);
}

unsigned go_detect_release(const struct elf *elf)
{
	const struct elf_section *s = elf_find_section_by_name(elf, ".go.buildinfo");
	unsigned release = s ? search_build_info(elf, s->file_off, s->elf_vaddr, s->size) : 0;
	for (size_t i = 0; i < MIN(elf->segment_count, GO_SEGMENTS_MAX) && !release; i++) {
		const struct elf_segment *load = &elf->segments[i];
		if (load->type == PT_LOAD && (load->flags & PF_W))
			release = search_build_info(elf, load->file_off, load->elf_vaddr,
						    load->file_size);
	}
	return release;
}

static bool find_layout(struct go_table *table, unsigned release, struct go_layout *ret)
{
	if (release < GO_RELEASE_OLDEST || release > GO_RELEASE_NEWEST)
		return false;
	size_t row = ARRAY_SIZE(LAYOUTS) - 1;
	while (LAYOUTS[row].release > release)
		row--;
	*ret = LAYOUTS[row].layout;
	return go_cpu_fill_layout(table, release, ret);
}

void go_set_layout(struct go_table *table, unsigned release, bool has_labels,
		   uint64_t cgo_call_vaddr, struct table *t)
{
	struct go_layout layout;
	t->runtime = RUNTIME_GO;
	if (find_layout(table, release, &layout)) {
		if (layout.g_location == GO_G_TLS_SLOT)
			layout.g_offset = table_get_mapping_offset(t, layout.g_offset);
		if (cgo_call_vaddr)
			layout.cgo_body =
				table_get_mapping_offset(t, cgo_call_vaddr + PROLOGUE_BYTES_MAX);
		if (!has_labels)
			layout.label_form = GO_LABELS_NONE;
		go_locate_goroutines(table, t, &layout);
		memcpy(t->layout, &layout, sizeof(layout));
	} else if (release) {
		table_set_unsupported(t, "Go 1.%u", release);
	} else if (table->magic != GO_MAGIC_1_16) { // Go 1.16 plugins have no version string
		table_set_unsupported(t, "Go of an unstated release");
	}
}
