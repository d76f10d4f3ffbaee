// The encoding of .NET frames and their symbols. This header has no includes, so that BPF can use
// it.
//
// A frame is an offset in the file that contains the method's assembly. For ReadyToRun code it is
// the instruction's file offset. For JIT-compiled code it is DOTNET_METHODS + the assembly's file
// offset + the method's row in the assembly's metadata.
#pragma once

#define DOTNET_METHODS 0x80000000u

// The bundle section that symbolizes those offsets. Its address corresponds to offset 0. It
// contains:
//
//	two counts	of ranges and of names
//	ranges		sorted: a start offset, and the index of the name from there on
//	names		the index of the enclosing name (a method's type), and a string offset
//	strings		NUL-terminated
//
// Integers have 32 bits, and name index 0 means no name.
#define DOTNET_NAMES_SECTION ".bobbin.dotnet"

#define DOTNET_STUB_NAME "[stub]"
