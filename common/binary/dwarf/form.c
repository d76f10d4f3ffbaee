#include "common/binary/dwarf/form.h"

// Encodings whose size depends on struct dwarf_format.
enum {
	ADDRESS_SIZED = ENCODING_UNKNOWN + 1,
	OFFSET_SIZED,
};

#define DW_FORM_ref_addr 0x10

static const struct form STANDARD_FORMS[] = {
	[0x00] = { VALUE_NONE, ENCODING_UNKNOWN },
	[0x01] = { VALUE_ADDRESS, ADDRESS_SIZED },	   // addr
	[0x02] = { VALUE_NONE, ENCODING_UNKNOWN },	   // reserved
	[0x03] = { VALUE_NONE, ENCODING_BLOCK2 },	   // block2
	[0x04] = { VALUE_NONE, ENCODING_BLOCK4 },	   // block4
	[0x05] = { VALUE_NUMBER, 2 },			   // data2
	[0x06] = { VALUE_NUMBER, 4 },			   // data4
	[0x07] = { VALUE_NUMBER, 8 },			   // data8
	[0x08] = { VALUE_INLINE_STRING, ENCODING_STRING }, // string
	[0x09] = { VALUE_NONE, ENCODING_BLOCK },	   // block
	[0x0a] = { VALUE_NONE, ENCODING_BLOCK1 },	   // block1
	[0x0b] = { VALUE_NUMBER, 1 },			   // data1
	[0x0c] = { VALUE_NUMBER, 1 },			   // flag
	[0x0d] = { VALUE_NUMBER, ENCODING_SLEB },	   // sdata
	[0x0e] = { VALUE_STRING, OFFSET_SIZED },	   // strp
	[0x0f] = { VALUE_NUMBER, ENCODING_ULEB },	   // udata
	[0x10] = { VALUE_REFERENCE, OFFSET_SIZED },	   // ref_addr
	[0x11] = { VALUE_UNIT_REFERENCE, 1 },		   // ref1
	[0x12] = { VALUE_UNIT_REFERENCE, 2 },		   // ref2
	[0x13] = { VALUE_UNIT_REFERENCE, 4 },		   // ref4
	[0x14] = { VALUE_UNIT_REFERENCE, 8 },		   // ref8
	[0x15] = { VALUE_UNIT_REFERENCE, ENCODING_ULEB },  // ref_udata
	[0x16] = { VALUE_NONE, ENCODING_INDIRECT },	   // indirect
	[0x17] = { VALUE_NUMBER, OFFSET_SIZED },	   // sec_offset
	[0x18] = { VALUE_NONE, ENCODING_BLOCK },	   // exprloc
	[0x19] = { VALUE_NONE, 0 },			   // flag_present
	[0x1a] = { VALUE_STRING_INDEX, ENCODING_ULEB },	   // strx
	[0x1b] = { VALUE_ADDRESS_INDEX, ENCODING_ULEB },   // addrx
	[0x1c] = { VALUE_ALT_REFERENCE, 4 },		   // ref_sup4
	[0x1d] = { VALUE_ALT_STRING, OFFSET_SIZED },	   // strp_sup
	[0x1e] = { VALUE_NONE, 16 },			   // data16
	[0x1f] = { VALUE_LINE_STRING, OFFSET_SIZED },	   // line_strp
	[0x20] = { VALUE_NONE, 8 },			   // ref_sig8
	[0x21] = { VALUE_NUMBER, 0 },			   // implicit_const
	[0x22] = { VALUE_NONE, ENCODING_ULEB },		   // loclistx
	[0x23] = { VALUE_RANGES_INDEX, ENCODING_ULEB },	   // rnglistx
	[0x24] = { VALUE_ALT_REFERENCE, 8 },		   // ref_sup8
	[0x25] = { VALUE_STRING_INDEX, 1 },		   // strx1
	[0x26] = { VALUE_STRING_INDEX, 2 },		   // strx2
	[0x27] = { VALUE_STRING_INDEX, 3 },		   // strx3
	[0x28] = { VALUE_STRING_INDEX, 4 },		   // strx4
	[0x29] = { VALUE_ADDRESS_INDEX, 1 },		   // addrx1
	[0x2a] = { VALUE_ADDRESS_INDEX, 2 },		   // addrx2
	[0x2b] = { VALUE_ADDRESS_INDEX, 3 },		   // addrx3
	[0x2c] = { VALUE_ADDRESS_INDEX, 4 },		   // addrx4
};

static struct form lookup_gnu_form(uint64_t code)
{
	switch (code) {
	case 0x1f01: // GNU_addr_index
		return (struct form){ VALUE_ADDRESS_INDEX, ENCODING_ULEB };
	case 0x1f02: // GNU_str_index
		return (struct form){ VALUE_STRING_INDEX, ENCODING_ULEB };
	case 0x1f20: // GNU_ref_alt
		return (struct form){ VALUE_ALT_REFERENCE, OFFSET_SIZED };
	case 0x1f21: // GNU_strp_alt
		return (struct form){ VALUE_ALT_STRING, OFFSET_SIZED };
	}
	return (struct form){ VALUE_NONE, ENCODING_UNKNOWN };
}

struct form form_lookup(uint64_t code, struct dwarf_format format)
{
	struct form form =
		code < ARRAY_SIZE(STANDARD_FORMS) ? STANDARD_FORMS[code] : lookup_gnu_form(code);
	if (form.encoding == ADDRESS_SIZED || (code == DW_FORM_ref_addr && format.version == 2))
		form.encoding = format.address_size;
	else if (form.encoding == OFFSET_SIZED)
		form.encoding = format.offset_size;
	return form;
}
