// An ELF file's headers, parsed once by libelf. Contents are read on demand with pread().
//
// Supports little-endian ELFCLASS32 and ELFCLASS64. A corrupt section header table is treated as
// absent, because a program runs without one.
#pragma once

#include <elf.h>

#include "common/io.h"

#define NT_GO_BUILD_ID 4 // with the owner "Go"

struct elf_section {
	const char *name; // never NULL
	uint32_t type, link, info;
	uint64_t flags, elf_vaddr, file_off, size, alignment, entry_size;
};

struct elf_segment {
	uint32_t type, flags;
	uint64_t file_off, elf_vaddr, file_size, memory_size, alignment;
};

struct elf {
	struct file_range file;
	uint8_t word_size; // 4 or 8
	uint16_t type, machine;
	uint64_t entry;
	struct elf_section *sections;
	size_t section_count;
	struct elf_segment *segments;
	size_t segment_count;
	char *section_names;
};

// Borrows `file->fd`, which must outlive *ret. -EBADMSG: not a supported ELF file.
int elf_new(const struct file_range *file, struct elf **ret);
void elf_free(struct elf *elf);
DEFINE_CLEANUP(struct elf *, elf_free)

// These return NULL if there is no match. A search by name or link skips sections without contents
// in the file (SHT_NULL, SHT_NOBITS).
const struct elf_section *elf_find_section_by_name(const struct elf *elf, const char *name);
const struct elf_section *elf_find_section_by_type(const struct elf *elf, uint32_t type);
const struct elf_section *elf_get_linked_section(const struct elf *elf,
						 const struct elf_section *from);

const struct elf_segment *elf_find_segment_by_type(const struct elf *elf, uint32_t type);

// Returns the PT_LOAD segment whose file-backed part contains `elf_vaddr`, or NULL.
const struct elf_segment *elf_find_load_segment(const struct elf *elf, uint64_t elf_vaddr);

// Replaces the contents of `out` with raw bytes of the file, without decompression. -EBADMSG: the
// range is out of bounds. -EFBIG: `size` exceeds ELF_READ_MAX.
#define ELF_READ_MAX GIB
int elf_read(const struct elf *elf, uint64_t file_off, uint64_t size, struct buffer *out);

static inline int elf_read_section(const struct elf *elf, const struct elf_section *section,
				   struct buffer *out)
{
	return elf_read(elf, section->file_off, section->size, out);
}

// Reads at a virtual address, translated by the program headers. A bundle has no segment contents.
int elf_read_vaddr(const struct elf *elf, uint64_t elf_vaddr, size_t size, void *ret);

// Copies the descriptor of the first note with this `owner` and `type` to `out`. -ENOENT: no such
// note.
int elf_read_note(const struct elf *elf, const char *owner, uint32_t type, struct buffer *out);

// Like elf_read_note() for notes in memory, which must be 4-byte aligned. *ret points into `notes`.
bool elf_find_note(struct cursor notes, uint64_t alignment, const char *owner, uint32_t type,
		   struct cursor *ret);

struct elf_symbol {
	uint32_t name; // offset into the linked string table
	uint8_t type, binding;
	uint16_t section;
	uint64_t elf_vaddr, size;
};

// Parses one symbol table entry and advances `c`.
static inline struct elf_symbol elf_parse_symbol(const struct elf *elf, struct cursor *c)
{
	struct elf_symbol s = { .name = cursor_le32(c) };
	if (elf->word_size == 4) {
		s.elf_vaddr = cursor_le32(c);
		s.size = cursor_le32(c);
	}
	uint8_t info = cursor_le16(c); // and st_other
	s.type = ELF64_ST_TYPE(info);
	s.binding = ELF64_ST_BIND(info);
	s.section = cursor_le16(c);
	if (elf->word_size == 8) {
		s.elf_vaddr = cursor_le64(c);
		s.size = cursor_le64(c);
	}
	return s;
}
