// Decodes a frame type, a position and a code record with that frame type's decoder.
#include "uploader/import/runtimes/runtimes.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct cursor c = cursor_of(data, size);
	enum frame_type type = cursor_u8(&c) % FRAME_TYPE_COUNT;
	uint32_t position = cursor_le32(&c);
	_cleanup_(profile_freep) struct profile *p = NULL;
	if (profile_new(&p) < 0)
		return 0;

	bool inlined;
	uint32_t location = code_add_location(p, type, c, position, &inlined);
	if (location)
		code_add_inlined_stack(p, profile_add_stack(p, 0, location), location);
	return 0;
}
