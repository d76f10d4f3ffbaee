#include "recorder/examiner/unwind/cfi/entries.h"

enum {
	PE_ABSPTR = 0x00,
	PE_ULEB128 = 0x01,
	PE_UDATA2 = 0x02,
	PE_UDATA4 = 0x03,
	PE_UDATA8 = 0x04,
	PE_SLEB128 = 0x09,
	PE_SDATA2 = 0x0a,
	PE_SDATA4 = 0x0b,
	PE_SDATA8 = 0x0c,
	PE_FORMAT = 0x0f,
	PE_PCREL = 0x10,
};

static uint64_t take_encoded_value(struct cursor *c, uint8_t encoding)
{
	switch (encoding & PE_FORMAT) {
	case PE_ABSPTR:
	case PE_UDATA8:
	case PE_SDATA8:
		return cursor_le64(c);
	case PE_UDATA4:
		return cursor_le32(c);
	case PE_SDATA4:
		return (int32_t)cursor_le32(c);
	case PE_UDATA2:
		return cursor_le16(c);
	case PE_SDATA2:
		return (int16_t)cursor_le16(c);
	case PE_ULEB128:
		return cursor_uleb(c);
	case PE_SLEB128:
		return cursor_sleb(c);
	}
	cursor_fail(c);
	return 0;
}

uint64_t cfi_take_pointer(const struct cfi_section *s, struct cursor *c, uint8_t encoding)
{
	uint64_t field_vaddr = s->elf_vaddr + ((uintptr_t)c->pos - (uintptr_t)s->bytes.pos);
	uint64_t value = take_encoded_value(c, encoding);
	if ((encoding & ~PE_FORMAT) == PE_PCREL)
		return field_vaddr + value;
	if (encoding & ~PE_FORMAT)
		cursor_fail(c);
	return value;
}

struct entry {
	struct cursor body;
	uint64_t next_offset, cie_offset;
	bool is_cie;
};

static bool read_header(const struct cfi_section *s, uint64_t offset, struct entry *ret)
{
	struct cursor c = cursor_at(s->bytes, offset);
	uint64_t length = cursor_le32(&c);
	bool is_dwarf64 = length == UINT32_MAX;
	if (is_dwarf64)
		length = cursor_le64(&c);
	uint64_t id_offset = s->bytes.left - c.left;
	ret->body = cursor_split(&c, length);
	ret->next_offset = s->bytes.left - c.left;

	uint64_t id =
		is_dwarf64 && !s->is_eh_frame ? cursor_le64(&ret->body) : cursor_le32(&ret->body);
	ret->is_cie = id == (s->is_eh_frame ? 0 : is_dwarf64 ? UINT64_MAX : UINT32_MAX);
	ret->cie_offset = s->is_eh_frame ? id_offset - id : id;
	return !c.failed;
}

static bool read_augmentation(const char *augmentation, struct cursor *c, struct cie *cie)
{
	cie->has_augmentation_data = *augmentation == 'z';
	if (!cie->has_augmentation_data)
		return !*augmentation;

	struct cursor data = cursor_split(c, cursor_uleb(c));
	while (*++augmentation) {
		if (*augmentation == 'R')
			cie->pointer_encoding = cursor_u8(&data);
		else if (*augmentation == 'P') // the personality routine
			take_encoded_value(&data, cursor_u8(&data));
		else if (*augmentation == 'L')
			cursor_u8(&data);
		else if (*augmentation == 'S')
			cie->is_signal_frame = true;
		else if (*augmentation != 'B' &&
			 *augmentation != 'G') // arm64's signing key and memory tags
			return false;
	}
	return !data.failed;
}

static bool read_cie(const struct cfi_section *s, uint64_t offset, struct cie *cie)
{
	struct entry entry;
	*cie = (struct cie){ .pointer_encoding = PE_ABSPTR };
	if (!read_header(s, offset, &entry) || !entry.is_cie)
		return false;

	struct cursor *c = &entry.body;
	uint8_t version = cursor_u8(c);
	const char *augmentation = cursor_string(c);
	if (version != 1 && version != 3 && version != 4)
		return false;
	if (version == 4 && cursor_le16(c) != 8) // 8-byte addresses, and no segment selectors
		return false;
	cie->code_alignment_factor = cursor_uleb(c);
	cie->data_alignment_factor = cursor_sleb(c);
	cie->return_column = version == 1 ? cursor_u8(c) : cursor_uleb(c);
	if (!read_augmentation(augmentation, c, cie) || c->failed)
		return false;
	cie->instructions = *c;
	cie->offset_plus_one = offset + 1;
	return true;
}

int cfi_read_entry(const struct cfi_section *s, uint64_t *offset, struct cie *cie, struct fde *ret)
{
	struct entry entry;
	if (!read_header(s, *offset, &entry))
		return -ENOENT;
	*offset = entry.next_offset;

	// A zero-length entry should terminate the section, but linkers leave some in the middle.
	struct cursor *c = &entry.body;
	if (c->failed || entry.is_cie || entry.cie_offset >= s->bytes.left)
		return 0;
	if (cie->offset_plus_one != entry.cie_offset + 1 && !read_cie(s, entry.cie_offset, cie))
		return 0;

	ret->elf_vaddr = cfi_take_pointer(s, c, cie->pointer_encoding);
	ret->size = take_encoded_value(c, cie->pointer_encoding);
	if (cie->has_augmentation_data)
		cursor_take(c, cursor_uleb(c));
	ret->instructions = *c;
	return !c->failed;
}
