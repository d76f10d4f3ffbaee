#include "uploader/export/response.h"

#include <ctype.h>
#include <inttypes.h>
#include <nettle/base64.h>

#include "common/text.h"
#include "common/units.h"
#include "uploader/codec/protobuf/gzip.h"
#include "uploader/codec/protobuf/unpack.h"
#include "uploader/codec/schema/otlp.pb-c.h"
#include "uploader/codec/schema/rpc.pb-c.h"

#define MESSAGE_MAX 700
#define DECOMPRESSED_MAX (4 * MIB)
#define MATCHED_TEXT_MAX (16 * KIB)

#define CREDENTIALS_HINT \
	"check the credentials in --header, --header-file or OTEL_EXPORTER_OTLP_HEADERS"
#define URL_HINT                                                                         \
	"check --endpoint and --protocol (gRPC is usually on port 4317, HTTP on 4318), " \
	"and that the receiver accepts profiles"
#define SCHEME_HINT "check whether --endpoint should start with http:// or https://"
#define LIBCURL_HINT "install libcurl 7.76 or later, with TLS and HTTP/2"
#define TLS_HINT "check --ca-file, --cert-file and --key-file, and the host name in --endpoint"

struct classification {
	enum outcome outcome;
	const char *hint;
	bool is_server_error; // The status does not tell whether the request is at fault.
};

static bool may_be_refusal(struct classification class)
{
	return class.outcome == OUTCOME_REFUSED || class.is_server_error;
}

static const struct {
	const char *name;
	struct classification class;
} GRPC_CODES[] = {
	{ "OK", { OUTCOME_ACCEPTED } },
	{ "CANCELLED", { OUTCOME_UNAVAILABLE } },
	{ "UNKNOWN", { OUTCOME_UNAVAILABLE, .is_server_error = true } },
	{ "INVALID_ARGUMENT", { OUTCOME_REFUSED } },
	{ "DEADLINE_EXCEEDED", { OUTCOME_UNAVAILABLE } },
	{ "NOT_FOUND", { OUTCOME_MISCONFIGURED, URL_HINT } },
	{ "ALREADY_EXISTS", { OUTCOME_REFUSED } },
	{ "PERMISSION_DENIED", { OUTCOME_MISCONFIGURED, CREDENTIALS_HINT } },
	{ "RESOURCE_EXHAUSTED", { OUTCOME_THROTTLED } },
	{ "FAILED_PRECONDITION", { OUTCOME_REFUSED } },
	{ "ABORTED", { OUTCOME_UNAVAILABLE } },
	{ "OUT_OF_RANGE", { OUTCOME_UNAVAILABLE } },
	{ "UNIMPLEMENTED", { OUTCOME_MISCONFIGURED, URL_HINT } },
	{ "INTERNAL", { OUTCOME_UNAVAILABLE, .is_server_error = true } },
	{ "UNAVAILABLE", { OUTCOME_UNAVAILABLE } },
	{ "DATA_LOSS", { OUTCOME_UNAVAILABLE } },
	{ "UNAUTHENTICATED", { OUTCOME_MISCONFIGURED, CREDENTIALS_HINT } },
};

// The results to which a pattern applies: a bit for each outcome, and one for server errors.
enum {
	IF_REFUSED = 1 << OUTCOME_REFUSED,
	IF_UNAVAILABLE = 1 << OUTCOME_UNAVAILABLE,
	IF_THROTTLED = 1 << OUTCOME_THROTTLED,
	IF_ANY_ERROR = IF_REFUSED | IF_UNAVAILABLE | IF_THROTTLED | 1 << OUTCOME_PARTIAL |
		       1 << OUTCOME_TOO_LARGE | 1 << OUTCOME_MISCONFIGURED,
	IF_SERVER_ERROR = 1 << OUTCOME_COUNT,
};

// Phrases of error messages from servers and TLS libraries, which refine an ambiguous status. They
// are separated by '|', and spelled as by normalize_message(). The first matching row applies.
static const struct {
	unsigned condition;
	const char *phrases;
	struct classification class;
} ERROR_MESSAGE_PATTERNS[] = {
	// Pyroscope's validation errors come first, because they can quote the profiled program.
	{ IF_REFUSED, "exceedsthesizelimit|exceedsthesamplescountlimit", { OUTCOME_TOO_LARGE } },
	{ IF_REFUSED, "failed:invalidargument", { OUTCOME_REFUSED } },
	{ IF_ANY_ERROR,
	  "ratelimit|rateexceeded|ratetoo|ingestionrate|requestrate|toomanyrequests|throttl|"
	  "slowdown|backpressure",
	  { OUTCOME_THROTTLED } },
	{ IF_REFUSED | IF_THROTTLED,
	  "toolarge|largerthanmax|exceedsmaximumsize",
	  { OUTCOME_TOO_LARGE } },
	{ IF_ANY_ERROR,
	  "resourceexhausted|quota|overcapacity|overload|ingestionlimit|serieslimit|persecond|"
	  "perminute",
	  { OUTCOME_THROTTLED } },
	{ IF_REFUSED, "toanhttpsserver|senttohttpsport", { OUTCOME_MISCONFIGURED, SCHEME_HINT } },
	{ IF_REFUSED, "sslcertificate", { OUTCOME_MISCONFIGURED, TLS_HINT } },
	{ IF_UNAVAILABLE, "wrongversionnumber", { OUTCOME_MISCONFIGURED, SCHEME_HINT } },
	{ IF_UNAVAILABLE,
	  "alertcertificate|alertbadcertificate|alertunknownca",
	  { OUTCOME_MISCONFIGURED, TLS_HINT } },
	{ IF_SERVER_ERROR,
	  "unauthenticated|unauthorized|permissiondenied",
	  { OUTCOME_MISCONFIGURED, CREDENTIALS_HINT } },
	{ IF_SERVER_ERROR,
	  "invalidargument|invalidrequest|malformedrequest|unmarshalrequest|profilewithlabels|"
	  "failedtoconvert",
	  { OUTCOME_REFUSED } },
	// The first phrase is in each of Pyroscope's write errors. Those for invalid data have
	// matched an earlier row.
	{ IF_SERVER_ERROR,
	  "pushserieswithindex|unavailable|deadlineexceeded|timeout|timedout|contextcanceled|"
	  "connectionrefused|connectionreset|nospaceleft|outofmemory|tryagain|retrylater|<html",
	  { OUTCOME_UNAVAILABLE } },
};

static struct classification classify_status_code(int status)
{
	switch (status) {
	case 200 ... 299:
		return (struct classification){ OUTCOME_ACCEPTED };
	case 420:
	case 429:
	case 509:
	case 529:
		return (struct classification){ OUTCOME_THROTTLED };
	case 408:
	case 502 ... 504:
	case 507:
		return (struct classification){ OUTCOME_UNAVAILABLE };
	case 413:
		return (struct classification){ OUTCOME_TOO_LARGE };
	case 401 ... 403:
	case 407:
	case 431:
	case 511:
		return (struct classification){ OUTCOME_MISCONFIGURED, CREDENTIALS_HINT };
	case 300 ... 399:
	case 404 ... 406:
	case 410:
	case 414:
	case 415:
	case 421:
	case 426:
	case 501:
	case 505:
		return (struct classification){ OUTCOME_MISCONFIGURED, URL_HINT };
	default:
		if (status >= 500)
			return (struct classification){ OUTCOME_UNAVAILABLE,
							.is_server_error = true };
		return (struct classification){ OUTCOME_REFUSED };
	}
}

// Removes from `message` each label set that Pyroscope quotes as '{...}'. Labels are arbitrary
// text, so they must not match a pattern, and they can be longer than MESSAGE_MAX.
static void elide_label_sets(char *message)
{
	for (char *start = message; (start = strstr(start, "'{")); start++) {
		char *end = strstr(start, "\"}'");
		if (end)
			memmove(start + 2, end + 1, strlen(end + 1) + 1);
	}
}

// Makes `message` lower-case and removes word separators, so that "Rate limit", "rate_limit" and
// "RateLimit" are equal.
static void normalize_message(char *message)
{
	char *out = message;
	for (; *message; message++)
		if (!strchr(" _-", *message))
			*out++ = (char)tolower((unsigned char)*message);
	*out = 0;
}

static bool contains_any_phrase(const char *message, const char *phrases)
{
	for (size_t length; *phrases; phrases += length + (phrases[length] == '|')) {
		length = strcspn(phrases, "|");
		if (memmem(message, strlen(message), phrases, length))
			return true;
	}
	return false;
}

// Modifies `message`.
static struct classification refine_classification(struct classification class, char *message)
{
	unsigned condition =
		class.is_server_error ? IF_SERVER_ERROR | IF_REFUSED : 1u << class.outcome;
	normalize_message(message);
	for (size_t i = 0; i < ARRAY_SIZE(ERROR_MESSAGE_PATTERNS); i++)
		if ((ERROR_MESSAGE_PATTERNS[i].condition & condition) &&
		    contains_any_phrase(message, ERROR_MESSAGE_PATTERNS[i].phrases))
			return ERROR_MESSAGE_PATTERNS[i].class;
	return class;
}

static void set_result(struct export_result *result, struct classification class,
		       const char *prefix, struct cursor message)
{
	while (message.left && strchr(" \r\n", message.pos[message.left - 1]))
		message.left--;
	char text[MATCHED_TEXT_MAX];
	snprintf(text, sizeof(text), "%.*s", (int)MIN(message.left, sizeof(text) - 1),
		 message.left ? (const char *)message.pos : "");
	if (strlen(text) > MESSAGE_MAX)
		elide_label_sets(text);
	snprintf(result->reason, sizeof(result->reason), "%s%s%.*s", prefix,
		 *prefix && *text ? ": " : "", MESSAGE_MAX, text);

	elide_label_sets(text);
	class = refine_classification(class, text);
	result->outcome = class.outcome;
	result->hint = class.hint;
	result->is_unexplained = class.is_server_error;
}

static struct cursor make_text_cursor(const char *text)
{
	return cursor_of(text, strlen(text));
}

static void classify_transport_error(int error, const struct http_reply *reply,
				     struct export_result *result)
{
	struct classification class = { OUTCOME_UNAVAILABLE };
	if (error == -EINVAL)
		class = (struct classification){ OUTCOME_MISCONFIGURED, URL_HINT };
	else if (error == -EKEYREJECTED)
		class = (struct classification){ OUTCOME_MISCONFIGURED, TLS_HINT };
	else if (error == -EOPNOTSUPP)
		class = (struct classification){ OUTCOME_MISCONFIGURED, LIBCURL_HINT };
	set_result(result, class, "", make_text_cursor(reply->error));
	if (error == -EMSGSIZE)
		result->outcome = OUTCOME_REFUSED;
	result->may_be_too_large = error == -ECONNRESET || error == -ETIMEDOUT || error == -EIO;
	if (!result->hint && (error == -ECONNRESET || error == -EIO))
		result->hint = "if this persists, " URL_HINT;
}

// An unparsable body is ignored: the status already reported that the data was accepted.
static void classify_success(struct cursor body, struct export_result *result)
{
	_cleanup_(unpack_arena_deinit) struct unpack_arena arena = {};
	Otlp__ExportProfilesServiceResponse *response;
	if (unpack_message(&arena, &otlp__export_profiles_service_response__descriptor, body.pos,
			   body.left, &response) < 0 ||
	    !response->partial_success)
		return;

	int64_t rejected_count = response->partial_success->rejected_profiles;
	char prefix[96] = "";
	if (rejected_count > 0)
		snprintf(prefix, sizeof(prefix),
			 "it refused %" PRId64 " of the profiles in a request", rejected_count);
	set_result(
		result,
		(struct classification){ rejected_count > 0 ? OUTCOME_PARTIAL : OUTCOME_ACCEPTED },
		prefix, make_text_cursor(response->partial_success->error_message));
	if (result->outcome == OUTCOME_THROTTLED) {
		result->outcome = OUTCOME_PARTIAL;
		result->throttled_profile_count = rejected_count;
	}
}

static bool has_content_type(const struct http_reply *reply, const char *type)
{
	return strncasecmp(http_reply_header(reply, "content-type") ?: "", type, strlen(type)) == 0;
}

static void classify_http_error(const struct http_reply *reply, struct classification class,
				struct export_result *result)
{
	_cleanup_(unpack_arena_deinit) struct unpack_arena arena = {};
	struct cursor message = buffer_cursor(&reply->body);
	Rpc__Status *status;
	if (has_content_type(reply, "application/x-protobuf") &&
	    unpack_message(&arena, &rpc__status__descriptor, message.pos, message.left, &status) ==
		    0)
		message = make_text_cursor(status->message);
	if (reply->status / 100 == 3)
		message = make_text_cursor(http_reply_header(reply, "location") ?: "");

	char prefix[32];
	snprintf(prefix, sizeof(prefix), "HTTP %d", reply->status);
	if (may_be_refusal(class) && reply->retry_after_ns)
		class = (struct classification){ OUTCOME_THROTTLED };
	set_result(result, class, prefix, message);
	result->retry_after_ns = reply->retry_after_ns;
}

void response_classify_http(int error, const struct http_reply *reply, struct export_result *ret)
{
	*ret = (struct export_result){};
	// An error status takes precedence over the connection error that often follows it.
	if (reply->status >= 300 || (reply->status < 200 && error == 0))
		classify_http_error(reply, classify_status_code(reply->status), ret);
	else if (has_content_type(reply, "text/html") && reply->body.size)
		set_result(ret, (struct classification){ OUTCOME_MISCONFIGURED, URL_HINT }, "",
			   make_text_cursor("the reply is a web page"));
	else if (error < 0)
		classify_transport_error(error, reply, ret);
	else
		classify_success(buffer_cursor(&reply->body), ret);
}

// Returns whether `details`, a google.rpc.Status in base64 with or without padding, contains a
// RetryInfo.
static bool find_retry_info(const char *details, uint64_t *ret_delay_ns)
{
	size_t size = BASE64_DECODE_LENGTH(strlen(details));
	_cleanup_free_ uint8_t *bytes = malloc(size + 1);
	_cleanup_(unpack_arena_deinit) struct unpack_arena arena = {};
	struct base64_decode_ctx base64;
	Rpc__Status *status;
	base64_decode_init(&base64);
	if (!bytes || !base64_decode_update(&base64, &size, bytes, strlen(details), details) ||
	    unpack_message(&arena, &rpc__status__descriptor, bytes, size, &status) < 0)
		return false;

	for (size_t i = 0; i < status->n_details; i++) {
		const Rpc__Any *any = status->details[i];
		Rpc__RetryInfo *info;
		if (!has_suffix(any->type_url, "/google.rpc.RetryInfo") ||
		    unpack_message(&arena, &rpc__retry_info__descriptor, any->value.data,
				   any->value.len, &info) < 0)
			continue;
		const Rpc__Duration *delay = info->retry_delay;
		if (delay && delay->seconds >= 0 && delay->nanos >= 0)
			*ret_delay_ns = MIN(delay->seconds, INT32_MAX) * NS_PER_S + delay->nanos;
		return true;
	}
	return false;
}

static void classify_grpc_success(const struct http_reply *reply, struct export_result *result)
{
	struct cursor c = buffer_cursor(&reply->body);
	bool compressed = cursor_u8(&c);
	struct cursor body = cursor_split(&c, __builtin_bswap32(cursor_le32(&c)));
	_cleanup_(buffer_deinit) struct buffer decompressed = {};
	if (compressed &&
	    gzip_decompress(body.pos, body.left, DECOMPRESSED_MAX, &decompressed) == 0)
		body = buffer_cursor(&decompressed);
	classify_success(body, result);
}

static void classify_grpc_error(uint64_t code, const struct http_reply *reply,
				struct export_result *result)
{
	bool is_known_code = code < ARRAY_SIZE(GRPC_CODES);
	struct classification class =
		is_known_code ? GRPC_CODES[code].class : (struct classification)
	{
		OUTCOME_REFUSED
	};
	const char *details = http_reply_header(reply, "grpc-status-details-bin") ?: "";
	if (find_retry_info(details, &result->retry_after_ns) && may_be_refusal(class))
		class = (struct classification){ OUTCOME_THROTTLED };

	char prefix[64], message[MATCHED_TEXT_MAX];
	snprintf(prefix, sizeof(prefix), "gRPC status %" PRIu64 " %s", code,
		 is_known_code ? GRPC_CODES[code].name : "(unknown)");
	snprintf(message, sizeof(message), "%s", http_reply_header(reply, "grpc-message") ?: "");
	percent_decode(message);
	set_result(result, class, prefix, make_text_cursor(message));
}

// The reply did not come from a gRPC server, so it cannot reject the data permanently.
static void classify_non_grpc_reply(const struct http_reply *reply, struct export_result *result)
{
	struct classification class = classify_status_code(reply->status);
	if (may_be_refusal(class) || class.outcome == OUTCOME_ACCEPTED)
		class = (struct classification){ OUTCOME_MISCONFIGURED, URL_HINT };
	classify_http_error(reply, class, result);
}

void response_classify_grpc(int error, const struct http_reply *reply, struct export_result *ret)
{
	*ret = (struct export_result){};
	uint64_t code;
	if (parse_count(http_reply_header(reply, "grpc-status") ?: "", &code) == 0) {
		if (code)
			classify_grpc_error(code, reply, ret);
		else
			classify_grpc_success(reply, ret);
	} else if (reply->status >= 200 && !has_content_type(reply, "application/grpc")) {
		classify_non_grpc_reply(reply, ret);
	} else if (error < 0) {
		classify_transport_error(error, reply, ret);
	} else {
		set_result(ret, (struct classification){ OUTCOME_UNAVAILABLE }, "",
			   make_text_cursor("the reply ended without a gRPC status"));
	}
}
