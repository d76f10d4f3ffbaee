// Constants of HotSpot's code records (docs/spool-format.md#code-records). This header has no
// includes, so that BPF can use it.
//
// A record is a flags byte followed by names, each a 16-bit length and modified UTF-8: a stub's
// name, or a method's class, name and source file. A method's line table follows, in the VM's
// encoding.
#pragma once

enum {
	HOTSPOT_STUB = 1,
	HOTSPOT_BIASED = 2,  // each UNSIGNED5 byte has a bias of 1, as from JDK 20 on
	HOTSPOT_INEXACT = 4, // the pc may be in a method that was inlined into this one
};

// Appended to the name of a method with HOTSPOT_INEXACT.
#define HOTSPOT_INEXACT_SUFFIX " [or an inlined method]"

// Key of the label of an allocation sample whose value is the VM's name of the object's class, such
// as "[Ljava/lang/String;".
#define HOTSPOT_CLASS_KEY "object.class"

// A longer name is truncated to this many bytes. Its length field has the original length.
#define HOTSPOT_NAME_MAX 2048

// A frame's position is its bytecode index + 1, or 0 if unknown. This flag marks an inlined frame.
#define HOTSPOT_INLINED (1u << 31)

// The VM encodes integers as UNSIGNED5. Byte N has the weight 64^N, and the last byte is the first
// one below HOTSPOT_UNSIGNED5_CONTINUATION, or the fifth.
#define HOTSPOT_UNSIGNED5_BYTES_MAX 5
#define HOTSPOT_UNSIGNED5_CONTINUATION 192

// In a line table, this byte precedes two signed UNSIGNED5 deltas, of the bytecode index and the
// line. Any other byte except the terminating 0 packs both deltas.
#define HOTSPOT_LINE_ESCAPE 0xff
