// Constants of the Lua and LuaJIT code record, shared by BPF and the uploader
// (docs/spool-format.md).
#pragma once

// The first line of a function that has no Lua source.
#define LUA_C_FUNCTION 0xffffffff

// Returns whether a chunk name with this first byte is a name. Any other is the source text itself.
static inline _Bool lua_is_chunk_name_prefix(unsigned char byte)
{
	return byte == '@' || byte == '=';
}
