// Input: a size byte, a thread context record of that size, then a process context.
#include "common/text.h"
#include "uploader/import/runtimes/otel.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct cursor c = cursor_of(data, size);
	uint8_t record_size = cursor_u8(&c);
	const uint8_t *record = cursor_take(&c, record_size);
	_cleanup_(profile_freep) struct profile *p = NULL;
	if (c.failed || profile_new(&p) < 0)
		return 0;

	const struct segment segment = {
		.processes = { &(struct segment_process){}, 1 },
		.threads = { &(struct segment_thread){}, 1 },
		.codes = { &(struct segment_code){ c.pos, c.left }, 1 },
		.frames = { &(struct segment_frame){ .type = FRAME_PROCESS_CONTEXT, .code = 1 },
			    1 },
		.nodes = { (struct segment_node[2]){}, 2 },
		.samples = { &(struct segment_sample){ .stack = 1 }, 1 },
	};
	_cleanup_(process_context_deinit) struct process_context context = {};
	process_contexts_read(p, &segment, &context);

	char hex[2 * UINT8_MAX + 1];
	_cleanup_vec_ label_vec labels = {};
	struct trace_link link = {};
	thread_context_decode(p, &context, hex_encode(record, record_size, hex), &labels, &link);
	profile_get_link(p, profile_add_linked_labels(p, &labels, &link), &link);
	return 0;
}
