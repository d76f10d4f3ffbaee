// Classifies arbitrary bytes as a receiver's reply. The input is a status code, a header length,
// the headers and the body.
#include "uploader/export/response.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct cursor c = cursor_of(data, size);
	_cleanup_(http_reply_deinit) struct http_reply reply = { .status = cursor_le16(&c) % 600 };
	struct cursor headers = cursor_split(&c, cursor_u8(&c));
	buffer_append(&reply.headers, headers.pos, headers.left);
	buffer_append(&reply.headers, "", 1);
	buffer_append(&reply.body, c.pos, c.left);

	struct export_result result;
	response_classify_http(0, &reply, &result);
	if (result.outcome == OUTCOME_ACCEPTED && reply.status / 100 != 2)
		abort();
	response_classify_grpc(0, &reply, &result);
	if (result.outcome == OUTCOME_ACCEPTED && !http_reply_header(&reply, "grpc-status"))
		abort();
	return 0;
}
