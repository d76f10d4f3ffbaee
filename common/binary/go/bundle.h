// The sections of a symbol bundle for Go. They replace the program data that the pclntab refers to.
#pragma once

#define GO_TABLE_SECTION ".gopclntab"

// The range from the first inline tree to the last, with all other bytes zeroed.
#define GO_TREES_SECTION ".bobbin.go.trees"

// The note contains three 64-bit values: the table's `text_vaddr` and `gofunc_vaddr`, and the
// address of the inline trees. A note without a pclntab section means that the file is Go, but that
// its pclntab was corrupt or in a format that the recorder did not support.
#define GO_NOTE_SECTION ".note.bobbin.go"
#define GO_NOTE_OWNER "Bobbin"
#define GO_NOTE_TYPE 0x6f47 // "Go"
