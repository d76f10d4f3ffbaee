#include "uploader/codec/otlp/value.h"

#include <inttypes.h>

string_id otlp_value_to_string(struct profile *p, const Otlp__AnyValue *value)
{
	char number[32];
	switch (value ? value->value_case : OTLP__ANY_VALUE__VALUE__NOT_SET) {
	case OTLP__ANY_VALUE__VALUE_STRING_VALUE:
		return profile_add_string(p, value->string_value);
	case OTLP__ANY_VALUE__VALUE_BYTES_VALUE:
		return profile_add_bytes(p, value->bytes_value.data, value->bytes_value.len);
	case OTLP__ANY_VALUE__VALUE_BOOL_VALUE:
		return profile_add_string(p, value->bool_value ? "true" : "false");
	case OTLP__ANY_VALUE__VALUE_INT_VALUE:
		snprintf(number, sizeof(number), "%" PRId64, value->int_value);
		return profile_add_string(p, number);
	case OTLP__ANY_VALUE__VALUE_DOUBLE_VALUE:
		snprintf(number, sizeof(number), "%g", value->double_value);
		return profile_add_string(p, number);
	default:
		return 0;
	}
}
