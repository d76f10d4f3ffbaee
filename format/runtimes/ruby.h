// Constants of the Ruby code record, shared by BPF and the uploader (docs/spool-format.md).
#pragma once

// A longer string is stored with RUBY_STRING_BYTES_MAX + 1 bytes, which marks it as truncated.
#define RUBY_STRING_BYTES_MAX 2048

// Flag in the size of a static string whose data was not resident. No data follows the size.
#define RUBY_STRING_UNREAD 0x8000
