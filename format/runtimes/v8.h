// Constants of V8 frames, shared by BPF and the uploader (docs/spool-format.md).
#pragma once

// A frame's position is its line number, with this bit set if it was inlined into the next frame.
#define V8_INLINED (1u << 31)

// The position of a frame in optimized code that has inlined functions, if the pc has no source
// position. The suffix is appended to its name.
#define V8_INEXACT (1u << 30)
#define V8_INEXACT_SUFFIX " [or an inlined function]"
